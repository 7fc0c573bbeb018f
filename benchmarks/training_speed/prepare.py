"""Write a training job, as `job.py` describes it, from the first rows of GSM8K or Dolly.

The validation rows are those that follow the training rows. The token ids, the labels and the adapter are those that
`PromptDataModule` and `LoRACausalLM` make by default.
"""

import argparse
import json
from itertools import islice
from pathlib import Path

from job import MAX_LENGTH
from lightning.pytorch import seed_everything

from lightning_lora import LoRACausalLM
from lightning_lora.datamodules import PromptDataModule


def as_prompt_and_response(row: dict[str, str]) -> dict[str, str]:
    """Convert a row of GSM8K, which has a `question`, or a row of Dolly."""
    if "question" in row:
        return {"prompt": row["question"], "response": row["answer"]}
    return {"prompt": f"{row['instruction']}\n\n{row['context']}".strip(), "response": row["response"]}


def write_split(folder: Path, split: str, rows: list[dict[str, str]], model: str) -> None:
    """Write a split's rows, both as text and as the tokens of `model`."""
    file = folder / f"{split}.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    data = PromptDataModule(str(file), tokenizer=model, max_length=MAX_LENGTH)
    data.setup()
    batches = (data.rows("train").batch([row]) for row in data.rows("train").ids)
    tokens = [{name: batch[name][0].tolist() for name in ("input_ids", "labels")} for batch in batches]
    (folder / f"{split}.tokens.json").write_text(json.dumps(tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="a JSONL file of GSM8K or Dolly")
    parser.add_argument("--model", required=True, help="the model to tokenise for and to adapt")
    parser.add_argument("--rows", type=int, required=True, help="the number of training rows")
    parser.add_argument("--validation-rows", type=int, required=True, help="the number of validation rows")
    parser.add_argument("--job", type=Path, required=True, help="the folder to write")
    arguments = parser.parse_args()

    arguments.job.mkdir(parents=True)
    with arguments.source.open(encoding="utf-8") as lines:
        rows = (as_prompt_and_response(json.loads(line)) for line in lines)
        write_split(arguments.job, "train", list(islice(rows, arguments.rows)), arguments.model)
        write_split(arguments.job, "validation", list(islice(rows, arguments.validation_rows)), arguments.model)
    seed_everything(0)
    module = LoRACausalLM(arguments.model)
    module.configure_model()
    module.model.save_pretrained(str(arguments.job / "adapter"), save_embedding_layers=False)


if __name__ == "__main__":
    main()
