"""Deciding which names of special tokens in a row are the user's text, and escaping those.

An *escaped* name is tokenised as ordinary text, as ``literal.py`` explains. A row is *rendered* if its text is already
laid out in the model's chat format.
"""

from collections.abc import Sequence
from dataclasses import replace

from lightning_lora.core.answer_metrics import THINK, THINK_END
from lightning_lora.datamodules.formatting.example import Example, Turn
from lightning_lora.datamodules.formatting.row_warnings import RowWarning
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer

_REASONING_TAGS = (THINK, THINK_END, "[THINK]", "[/THINK]")
_RENDERED = RowWarning("read {} as already laid out in the model's chat format, special tokens included", is_minor=True)


def escape_special_tokens(
    example: Example, tokenizer: LiteralTokenizer, ends: Sequence[str] = (), may_be_rendered: bool = True
) -> Example:
    """Escape the names of special tokens in an example, and add warnings about what was done.

    There are three exceptions. A row that is already laid out in the model's chat format stays as it is. A reply
    keeps its reasoning tags. And one of the ``ends`` at the end of a reply or a plain text is taken as its end
    token, if the text names no other special token.
    """
    if may_be_rendered and _is_rendered(example, tokenizer):
        return replace(example, is_rendered=True, warnings=[*example.warnings, _RENDERED])
    if not any(map(tokenizer.names_in, example.texts())):
        return example

    warnings = list(example.warnings)
    trimmed = _strip_written_end_tokens(example, tokenizer, ends)
    if trimmed.texts() != example.texts():
        warnings.append(
            RowWarning("took the name of the end token, at the end of a text, as that token in {}", is_minor=True)
        )
    escaped = trimmed.map_texts(tokenizer.escape)
    escaped = replace(escaped, turns=[_unescape_reasoning_tags(turn, tokenizer) for turn in escaped.turns])
    if escaped.texts() != trimmed.texts():
        names = [name for text in trimmed.texts() for name in tokenizer.names_in(text)]
        advice = "To have a name read as its token, list it in data.special_tokens."
        warnings.append(RowWarning("kept the names of special tokens as text in {}", names, advice))
    return replace(escaped, warnings=warnings)


def strip_written_end_token(text: str, tokenizer: LiteralTokenizer, ends: Sequence[str]) -> str:
    """Remove one of ``ends`` from the end of a text that names no other special token, so it will not get two."""
    names = [name for name in tokenizer.names_in(text) if name not in _REASONING_TAGS]
    if len(names) == 1 and names[0] in ends and text.rstrip().endswith(names[0]) and text.strip() != names[0]:
        return text.rstrip().removesuffix(names[0])
    return text


def _is_rendered(example: Example, tokenizer: LiteralTokenizer) -> bool:
    if not example.turns:
        return tokenizer.framing.is_rendered(example.fields["text"], is_prompt=False)
    # Only a prompt that came as one string may be rendered already. The content of a message never is.
    prompt = example.turns[0]["content"]
    # A conversation's `prompt` field starts with a role, as in "user: ", and a string's starts with the text itself.
    is_string = example.fields.get("prompt", "").startswith(prompt[:100]) and example.turns[0]["role"] == "user"
    if not is_string or len(example.turns) > 2:
        return False
    # The header of the reply's turn may stand at the start of the completion.
    header = example.turns[-1]["content"].partition("\n")[0] if example.is_answered else ""
    return any(tokenizer.framing.is_rendered(text, is_prompt=True) for text in {prompt, prompt + header})


def _strip_written_end_tokens(example: Example, tokenizer: LiteralTokenizer, ends: Sequence[str]) -> Example:
    if not example.turns:
        return example.map_texts(lambda text: strip_written_end_token(text, tokenizer, ends))
    turns = list(example.turns)
    for index in example.replies:
        turns[index] = turns[index] | {"content": strip_written_end_token(turns[index]["content"], tokenizer, ends)}
    return replace(example, turns=turns)


def _unescape_reasoning_tags(turn: Turn, tokenizer: LiteralTokenizer) -> Turn:
    if turn["role"] != "assistant":
        return turn
    content = turn["content"]
    for tag in _REASONING_TAGS:
        content = content.replace(tokenizer.escape(tag), tag)
    return turn | {"content": content}
