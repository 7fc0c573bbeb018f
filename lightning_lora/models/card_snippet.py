"""The Python snippet in a model card, which loads the model as it was trained and gives it one input.

peft's files have no place for the base's dtype or a classifier's classes, so the snippet passes those. In bfloat16, the
logits of an adapter that was trained in float32 would move by up to about 1.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from peft import PeftModel
from transformers import PreTrainedModel

FOLDER_PLACEHOLDER = "path/to/this/folder"

_TASKS = {"causal": "CausalLM", "seq2seq": "Seq2SeqLM", "classifier": "SequenceClassification"}
_QUANTIZATION_OPTIONS = (
    "load_in_8bit",
    "load_in_4bit",
    "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
    "bnb_4bit_compute_dtype",
    "llm_int8_threshold",
    "llm_int8_skip_modules",
)


class PromptFrame(NamedTuple):
    """How a language model was given its prompts.

    Attributes:
        pieces: The texts between which the user's text goes.
        adds_special_tokens: Whether the tokenizer adds its own start or end tokens to the result.
        stop_ids: The tokens that end an answer.
    """

    pieces: Sequence[str]
    adds_special_tokens: bool
    stop_ids: Sequence[int]


def snippet(
    model: PeftModel | PreTrainedModel, metadata: Mapping[str, Any], has_tokenizer: bool, frame: PromptFrame | None
) -> str:
    """Return the code, given the folder's manifest. A language model with a tokenizer has a ``frame``."""
    is_adapter = isinstance(model, PeftModel)
    loader = ("AutoPeftModel" if is_adapter else "AutoModel") + _task_suffix(model, metadata)
    options = {name: repr(value) for name, value in _loading_options(model, metadata).items()}
    from_transformers = [] if is_adapter else [loader]
    if has_tokenizer:
        from_transformers.append("AutoTokenizer")
    if metadata.get("quantization") in ("4bit", "8bit"):
        from_transformers.append("BitsAndBytesConfig")
        quantization = model.config.quantization_config.to_dict()
        arguments = ", ".join(f"{name}={quantization[name]!r}" for name in _QUANTIZATION_OPTIONS)
        options["quantization_config"] = f"BitsAndBytesConfig({arguments})"

    lines = []
    network = model.get_base_model() if isinstance(model, PeftModel) else model
    if type(network).__module__.startswith("lightning_lora.cat"):
        lines.append("import lightning_lora.cat  # This registers the architecture with transformers.")
    if is_adapter:
        lines.append(f"from peft import {loader}")
    if from_transformers:
        lines.append(f"from transformers import {', '.join(from_transformers)}")
    lines += ["", f'folder = "{FOLDER_PLACEHOLDER}"', f"model = {loader}.from_pretrained(", "    folder,"]
    lines += [*(f"    {name}={value}," for name, value in options.items()), ")"]
    if has_tokenizer:
        lines += ["tokenizer = AutoTokenizer.from_pretrained(folder)", ""]
        lines += _classifying_lines(metadata) if frame is None else _generating_lines(metadata, frame)
    return "\n".join(lines)


def _task_suffix(model: PeftModel | PreTrainedModel, metadata: Mapping[str, Any]) -> str:
    """Return the end of the name of the Auto class, such as ``ForCausalLM``."""
    if not isinstance(model, PeftModel):
        return f"For{_TASKS[metadata['kind']]}"
    return type(model).__name__.removeprefix("PeftModel")


def _loading_options(model: PeftModel | PreTrainedModel, metadata: Mapping[str, Any]) -> dict[str, Any]:
    options = {"dtype": metadata["dtype"]}
    if isinstance(model, PeftModel) and model.active_peft_config.task_type == "SEQ_CLS":
        config: Any = model.get_base_model().config
        options |= {"id2label": config.id2label, "pad_token_id": config.get_text_config().pad_token_id}
        options["ignore_mismatched_sizes"] = True  # The base may have a head for other classes.
    return options


def _generating_lines(metadata: Mapping[str, Any], frame: PromptFrame) -> list[str]:
    parts = [part for piece in frame.pieces for part in (repr(piece), "text")][:-1]
    prompt = " + ".join(part for part in parts if part != "''")
    special = "" if frame.adds_special_tokens else "add_special_tokens=False, "
    new_tokens = "output[0]" if metadata["kind"] == "seq2seq" else 'output[0, inputs["input_ids"].shape[1] :]'
    return [
        'text = "Hello!"',
        f"prompt = {prompt}",
        f'inputs = tokenizer(prompt, {special}return_token_type_ids=False, return_tensors="pt").to(model.device)',
        f"output = model.generate(**inputs, max_new_tokens=64, do_sample=False, eos_token_id={list(frame.stop_ids)})",
        f"print(tokenizer.decode({new_tokens}, skip_special_tokens=True))",
    ]


def _classifying_lines(metadata: Mapping[str, Any]) -> list[str]:
    texts = '"Hello!", "Good morning!"' if metadata.get("layout") == "pair_label" else '"Hello!"'
    if metadata.get("regression"):
        answer = "logits.item()"
    elif metadata.get("multi_label"):
        answer = "[name for index, name in model.config.id2label.items() if logits[index] > 0]"
    else:
        answer = "model.config.id2label[logits.argmax().item()]"
    return [
        f'inputs = tokenizer({texts}, return_tensors="pt").to(model.device)',
        "logits = model(**inputs).logits[0]",
        f"print({answer})",
    ]
