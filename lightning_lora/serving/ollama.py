"""Preparing the folder of a merged model for ``ollama create``, which converts and quantises the weights itself."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedConfig

from lightning_lora.core.data_settings import DataSettings
from lightning_lora.core.files import write_json, write_text
from lightning_lora.core.text import listing
from lightning_lora.datamodules.formatting.templates import Prompter
from lightning_lora.errors import InputError, InputWarning, warn
from lightning_lora.serving.ollama_template import Message, Separators, conversation
from lightning_lora.serving.ollama_tokenizer import agreements, closest_tokenizer, is_byte_level_bpe

MODELFILE = "Modelfile"

_ROPE_TYPES = {"llama": ("default", "llama3"), "qwen2": ("default",)}
"""The architectures that Ollama is known to convert faithfully, with the kinds of position embedding that it keeps."""
_ASSUMED_SETTINGS = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "use_sliding_window": False}
"""Settings that Ollama does not read, with the values that it assumes."""
_DEFAULT_CONTEXT = 4096
_INSTEAD = "Export it with --merge instead, for a server that reads transformers' files."

_CONVERSATIONS = (
    conversation("How long do returns take?"),
    conversation("Name a colour", system="Answer in one word."),
    conversation("Hello", "Good morning.", "Is the shop open?"),
    conversation("Hello!", "Good morning", "Is it open", "Yes!", "Thank you.", system="Be brief"),
)
"""Ollama has to give these exactly the tokens that they have in training, or the export is refused."""
_HARD_TEXTS = {
    "apostrophes and quotes": "What's a \"refund\" (and why don't I get one)?",
    "numbers": "It cost $1234567.89 in 2024, or 15%.",
    "blank lines": "First part.\n\nSecond part:\n- one\n- two",
    "indented lines": "def area(r):\n    return 3 * r  # roughly",
    "other scripts": "Grüße! 你好，世界。 Привет",  # noqa: RUF001
}


class OllamaExport:
    """The changes that make a merged model's folder ready for Ollama.

    Creating it needs no weights. It raises ``InputError`` if Ollama would run another network than the trained one, or
    would give it other prompts.

    Args:
        config: The model's configuration.
        prompter: What lays out the model's prompts.
        settings: The model's data settings.
    """

    def __init__(self, config: PreTrainedConfig, prompter: Prompter, settings: DataSettings) -> None:
        _require_known_architecture(config)
        self._prompter = prompter
        self._settings = settings
        self._continues_texts = settings.layout == "text"
        backend = getattr(prompter.tokenizer, "backend_tokenizer", None)
        if backend is None or not is_byte_level_bpe(backend):
            raise InputError(
                f"--format is ollama, and the model's tokenizer, {type(prompter.tokenizer).__name__}, is not a "
                f"byte-level BPE. Ollama would give its prompts other tokens than training did. {_INSTEAD}"
            )
        self._template, self._tokenizer = self._carry_over_prompts(backend)

    def write(self, folder: Path) -> None:
        """Add the Modelfile to a merged model's folder, and change its other files into those that Ollama reads."""
        tokenizer = self._prompter.tokenizer
        stops = [tokenizer.decode([token]) for token in self._prompter.stop_ids]
        # `generate` is greedy and has no penalty, and Ollama's own defaults are neither.
        parameters = ["temperature 0", "repeat_penalty 1", *(f'stop "{stop}"' for stop in stops)]
        if (self._settings.max_length or 0) > _DEFAULT_CONTEXT:
            parameters.append(f"num_ctx {self._settings.max_length}")
        lines = ["FROM .", f'TEMPLATE """{self._template}"""', *(f"PARAMETER {parameter}" for parameter in parameters)]
        write_text(folder / MODELFILE, "\n".join(lines) + "\n")
        write_text(folder / "tokenizer.json", self._tokenizer.to_str())

        # The template has any start token, so Ollama must add none. It reads that setting only beside a start token.
        special = {"add_bos_token": False, "add_eos_token": False, "bos_token": tokenizer.bos_token or stops[0]}
        _update_json(folder / "tokenizer_config.json", special | {"eos_token": stops[0]})
        _update_json(folder / "generation_config.json", {"eos_token_id": self._prompter.stop_ids})

        # Ollama reads the names that these settings had before transformers 5, and silently uses defaults without them.
        rope = json.loads((folder / "config.json").read_bytes())["rope_parameters"]
        _update_json(folder / "config.json", {"rope_theta": rope["rope_theta"], "rope_scaling": rope})

    def _carry_over_prompts(self, backend: Tokenizer) -> tuple[str, Tokenizer]:
        """Return the Go template and the tokenizer with which Ollama gives the model the prompts of its training."""
        separators = self._separators()
        required = _CONVERSATIONS[:1] if self._continues_texts else _CONVERSATIONS
        probes = [*required, *map(conversation, _HARD_TEXTS.values())]
        texts = [separators.render(messages) for messages in probes]
        expected = [self._prompt_ids(messages) for messages in probes]
        tokenizer = closest_tokenizer(backend, texts, expected)
        agrees = agreements(tokenizer, texts, expected)
        if not all(agrees[: len(required)]):
            raise self._refusal(f"Ollama would give the prompt {texts[agrees.index(False)]!r} other tokens")
        if kinds := [kind for kind, is_same in zip(_HARD_TEXTS, agrees[len(required) :], strict=True) if not is_same]:
            warn(
                f"Ollama cannot split {listing(kinds)} exactly as this model's tokenizer does, so it may answer a "
                "prompt that has those differently from generate."
            )
        return separators.go_template(), tokenizer

    def _separators(self) -> Separators:
        if self._continues_texts:
            start = self._decode(self._prompter.template.tokenizer.start_ids)
            return Separators(start, start, after_system="\n\n", before_reply="", after_reply="", end="")
        try:
            separators = Separators.of(lambda messages: self._decode(self._prompt_ids(messages)))
        except InputError as error:
            raise self._refusal("it refuses a system message or a second question") from error
        if separators is None:
            raise self._refusal("it does not show each message exactly once")
        return separators

    def _prompt_ids(self, messages: list[Message]) -> list[int]:
        with warnings.catch_warnings(action="ignore", category=InputWarning):  # These prompts are not the user's.
            if self._continues_texts:
                return self._prompter.opening_ids(messages[0]["content"])
            return self._prompter.prompt_ids(messages)

    def _decode(self, ids: list[int]) -> str:
        return str(self._prompter.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _refusal(self, reason: str) -> InputError:
        template = self._settings.template or "auto"
        return InputError(
            f"--format is ollama, and the template {template!r} cannot be carried over: {reason}. {_INSTEAD}"
        )


def _require_known_architecture(config: PreTrainedConfig) -> None:
    subject = f"--format is ollama, and the model's architecture is {config.model_type}"
    if config.model_type not in _ROPE_TYPES:
        raise InputError(f"{subject}. Only {' and '.join(_ROPE_TYPES)} can be carried over. {_INSTEAD}")
    assumed = _ASSUMED_SETTINGS | {"head_dim": config.hidden_size // config.num_attention_heads}
    lost = {name: getattr(config, name) for name, value in assumed.items() if getattr(config, name, value) != value}
    rope: Any = config.rope_parameters
    if rope["rope_type"] not in _ROPE_TYPES[config.model_type]:
        lost["rope_type"] = rope["rope_type"]
    if lost:
        settings = listing(f"{name} {value}" for name, value in lost.items())
        raise InputError(f"{subject}, with {settings}, which Ollama would not keep. {_INSTEAD}")


def _update_json(path: Path, entries: Mapping[str, Any]) -> None:
    write_json(path, json.loads(path.read_bytes()) | dict(entries))
