"""The README of a saved adapter: the lines of plain peft that load it as it was trained.

peft's own files have no place for the base's dtype, and transformers loads a base in the dtype that it was stored in.
In bfloat16, that moves the logits of an adapter that was trained in float32 by up to about 1.
"""

from typing import Any

from peft import PeftModel

_LOADERS = {
    "CAUSAL_LM": "AutoPeftModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoPeftModelForSeq2SeqLM",
    "SEQ_CLS": "AutoPeftModelForSequenceClassification",
}
_TEXT = """\
---
library_name: peft
---

# An adapter for {base}

It was trained on the base in **{dtype}**. Unless it is told so, peft loads the base in the type that it was stored in,
and the logits then differ. These lines load the model as it was trained:

```python
from peft import {loader}

model = {loader}.from_pretrained(
{arguments}
)
```
{quantization}"""


def adapter_card(model: PeftModel, dtype: str, quantization: str | None) -> str:
    """Return the README's text. ``dtype`` is the name of the dtype of the base's frozen weights."""
    config = model.active_peft_config
    task = getattr(config.task_type, "value", config.task_type)
    options: dict[str, Any] = {"dtype": dtype}
    if task == "SEQ_CLS":
        base: Any = model.get_base_model().config
        options |= {"id2label": base.id2label, "pad_token_id": base.get_text_config().pad_token_id}
        # The base may have a head for other classes, and the adapter brings its own.
        options["ignore_mismatched_sizes"] = True
    arguments = ['"path/to/this/folder"', *(f"{name}={value!r}" for name, value in options.items())]
    note = f"\nThe base was also quantised to {quantization} by bitsandbytes, so pass a `quantization_config` too.\n"
    return _TEXT.format(
        base=config.base_model_name_or_path,
        dtype=dtype,
        loader=_LOADERS.get(task, "AutoPeftModel"),
        arguments="\n".join(f"    {argument}," for argument in arguments),
        quantization="" if quantization in (None, "none") else note,
    )
