"""The names of the options that chose a model, for use in error messages."""

from typing import NamedTuple


class OptionNames(NamedTuple):
    """The options that gave a base model, its adapter and its quantisation.

    In distillation, the teacher is built by the same code as the model that is trained, and its errors have to name the
    teacher's options, such as ``model.teacher_adapter``.
    """

    base: str
    adapter: str
    quantization: str


MODEL_OPTIONS = OptionNames("model.model_name_or_path", "model.adapter", "model.quantization")
