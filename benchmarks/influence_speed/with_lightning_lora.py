"""The influence job with `InfluenceScoring` at its defaults.

Unlike the peers' time, this one includes reading and tokenising the rows, self-influence, and writing the report.
"""

from job import DAMPING, Job, measure
from lightning.pytorch import Trainer
from safetensors.torch import load_file
from torch import Tensor

from lightning_lora import LoRACausalLM
from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.datamodules import PromptDataModule


def score(job: Job) -> Tensor:
    module = LoRACausalLM(adapter=str(job.folder / "adapter"))
    # Loading is not timed, so the module is handed what every contender gets.
    module.model, module.config, module.tokenizer = job.model, job.model.config, job.tokenizer
    scoring = InfluenceScoring(job.estimator, normalize="none", queries=str(job.folder / "test.jsonl"), damping=DAMPING)
    trainer = Trainer(
        accelerator="cpu", callbacks=[scoring], default_root_dir=job.scratch, logger=False, enable_progress_bar=False
    )
    trainer.validate(module, PromptDataModule(str(job.folder / "train.jsonl")), verbose=False)
    return load_file(job.scratch / "version_0" / "influence" / "scores.safetensors")["scores"]


if __name__ == "__main__":
    measure(score)
