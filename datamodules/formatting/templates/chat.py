"""Laying out conversations with the tokenizer's own chat template, and finding the replies in the result.

The *generation prompt* is the rendered conversation up to where the model starts its reply. A *probe* is a placeholder
turn with a text that no real row contains, which shows where the template puts that turn. A *marker* is the name of a
token that was added to the vocabulary, such as ``<|im_end|>``.
"""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from lightning_lora.datamodules.formatting.example import REASONING, Example, Turn
from lightning_lora.datamodules.formatting.templates.base import Dialogue, end_token, strip_end_token
from lightning_lora.datamodules.formatting.templates.framing import marker_pattern
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer, Span
from lightning_lora.datamodules.formatting.templates.rendering import (
    PROBE_PROMPT,
    PROBE_REPLY,
    Renderer,
    Tools,
    common_prefix,
)
from lightning_lora.datamodules.formatting.templates.rewriting import PROBE_CALL, Rewriter
from lightning_lora.datamodules.formatting.templates.thinking import (
    PROBE_REASONING,
    THINKING_ARGUMENT,
    detect_thinking_format,
    escape_mentioned_tags,
)
from lightning_lora.errors import InputError

_HEADER_CHARACTERS = 100
"""How far before a reply the marker that opens its turn is looked for."""
_REPLY_NOT_FOUND = (
    "the chat template does not show where the response lies. Set data.template to plain, or name another "
    "data.tokenizer."
)


class ChatTemplate:
    """Lays out a conversation as the template's generation prompt, followed by the last reply.

    Training therefore starts that reply from exactly the tokens that generation does. Replies are found by rendering
    the conversation with a probe in place of each. Their own text is never searched for, since a prompt may contain
    it too.

    Args:
        tokenizer: The tokenizer, which holds the template.
        arguments: The variables that the template is given besides the messages.
        preserve_thinking: Lay out every earlier reply as it was when it was the last. Reasoning models' templates
            otherwise remove its reasoning tags, so it would be trained after a prompt that generation never gives.

    Attributes:
        thinking: How the template frames reasoning.
    """

    def __init__(
        self, tokenizer: LiteralTokenizer, arguments: Mapping[str, Any] | None = None, preserve_thinking: bool = False
    ) -> None:
        _require_chat_template(tokenizer)
        self._preserve_thinking = preserve_thinking
        self.tokenizer = tokenizer
        self._arguments = dict(arguments or {})
        self._renderer = Renderer(tokenizer.tokenizer, self._arguments)
        self._markers = marker_pattern(tokenizer.tokenizer)
        self._variants: dict[str, ChatTemplate] = {}

        opening = self._renderer.try_render([PROBE_PROMPT], to_generate=True)
        self._has_generation_prompt = opening != self._renderer.try_render([PROBE_PROMPT])
        prompt = self._generation_prompt([PROBE_PROMPT], (), self._renderer.try_render)
        self.thinking = detect_thinking_format(
            prompt, self._renderer.try_render, self._arguments.get(THINKING_ARGUMENT)
        )
        self._rewriter = Rewriter.for_template(self._renderer)

        self._before_end, end = self._find_reply_ending()
        self._ends_turns = end is not None
        self.end = end or end_token(tokenizer.tokenizer)
        self.end_id = tokenizer.ids([self.end])[0][-1]

    @cached_property
    def stop_ids(self) -> list[int]:
        """The ids that end a reply. Some templates end a reply that calls a tool with a token of its own."""
        with suppress(InputError):
            ((ids, replies, _),) = self.dialogues([Example({}, [PROBE_PROMPT, PROBE_CALL])])
            _, reply_stop = replies[-1]
            last = ids[reply_stop - 1]
            if last in self.tokenizer.tokenizer.added_tokens_decoder:
                return [self.end_id, last]
        return [self.end_id]

    def keeps_earlier_replies(self, with_reasoning: bool) -> bool:
        """Return whether a reply still follows its own generation prompt once a later turn is added.

        If ``with_reasoning`` is set, the reply must also keep its reasoning.
        """
        reply = (
            self.thinking.place_reasoning(PROBE_REPLY | {REASONING: PROBE_REASONING}) if with_reasoning else PROBE_REPLY
        )
        first = self.thinking.edit_prompt(self._generation_prompt([PROBE_PROMPT], (), self._renderer.try_render))
        second = self._generation_prompt([PROBE_PROMPT, reply, PROBE_PROMPT], (), self._renderer.try_render)
        first_ids, second_ids = self.tokenizer.ids([first, second])
        is_prefix = second_ids[: len(first_ids)] == first_ids
        if not second:  # The template refuses a later turn, so it never rewrites a reply.
            return True
        return is_prefix and (PROBE_REASONING in second or not with_reasoning)

    def takes_argument(self, argument: str) -> bool:
        """Return whether an argument of this name has any effect on the template."""
        can_be_switched = self.thinking.is_open or self.thinking.is_closed
        return (argument == THINKING_ARGUMENT and can_be_switched) or self._renderer.takes_argument(argument)

    def dialogues(self, examples: Sequence[Example]) -> list[Dialogue]:
        laid_out = [self._for_example(example)._lay_out(example) for example in examples]
        encodings = self.tokenizer(
            [text for text, _ in laid_out], add_special_tokens=False, return_offsets_mapping=True
        )
        dialogues = []
        for example, (text, spans), encoding in zip(examples, laid_out, encodings, strict=True):
            ids, offsets = encoding["input_ids"], encoding["offset_mapping"]
            replies = [self._token_span(text, span, offsets) for span in spans]
            has_earlier_replies = len(spans) > int(example.is_answered)
            if self._preserve_thinking and has_earlier_replies:
                ids, replies = self._tokenize_by_turn(text, spans)
            elif example.is_answered:
                ids, replies[-1] = self._align_last_prompt(text, spans[-1], ids, offsets)
            dialogues.append(Dialogue(ids, replies, text))
        return dialogues

    def source(self, example: Example) -> str:
        text, spans = self._for_example(example)._lay_out(example)
        return text[: spans[-1][0]] if example.is_answered else text

    def strip_frame(self, generated: str, is_cut: bool) -> str:
        return self.thinking.strip_frame(generated.removesuffix(self._before_end), is_cut)

    def _find_reply_ending(self) -> tuple[str, str | None]:
        """Return the two markers with which the template ends a reply.

        The first stands between the reply and its end token, and is usually empty. The second is the end token, or
        ``None`` if the template puts no marker after a reply.
        """
        rendered = self._renderer.try_render([PROBE_PROMPT, PROBE_REPLY])
        _, _, after_reply = rendered.rpartition(PROBE_REPLY["content"])
        after_reply = after_reply.lstrip()
        marker = self._markers.match(after_reply)
        if marker is None:
            return "", None
        # A token that also closes reasoning cannot end a reply. If another token follows it, that one does.
        following = self._markers.match(after_reply, marker.end())
        if following and marker[0] in self.thinking.closing:
            return marker[0], following[0]
        return "", marker[0]

    def _for_example(self, example: Example) -> "ChatTemplate":
        """Return the template with a row's own arguments, which override those of the whole data set."""
        if not example.template_arguments:
            return self
        key = json.dumps(example.template_arguments, sort_keys=True)
        if key not in self._variants:
            arguments = {**self._arguments, **example.template_arguments}
            self._variants[key] = ChatTemplate(self.tokenizer, arguments, self._preserve_thinking)
        return self._variants[key]

    def _token_span(self, text: str, characters: Span, offsets: list[Span]) -> Span:
        """Return the span of the tokens that overlap a span of characters."""
        start, stop = (self.tokenizer.offset(text, position) for position in characters)
        # The span runs from the first token that ends after `start` to the last one that begins before `stop`.
        first = bisect_right(offsets, start, key=lambda span: span[1])
        return first, bisect_left(offsets, stop, key=lambda span: span[0])

    def _tokenize_by_turn(self, text: str, replies: list[Span]) -> tuple[list[int], list[Span]]:
        """Tokenise each reply apart from what precedes it, so that each has the prompt that generation gives it."""
        ids: list[int] = []
        spans = []
        done = 0
        for start, stop in replies:
            ids += self.tokenizer.continuation_ids(text[done:start]) if ids else self.tokenizer.ids([text[:start]])[0]
            reply = self.tokenizer.continuation_ids(text[start:stop])
            spans.append((len(ids), len(ids) + len(reply)))
            ids += reply
            done = stop
        return ids + self.tokenizer.continuation_ids(text[done:]), spans

    def _align_last_prompt(self, text: str, reply: Span, ids: list[int], offsets: list[Span]) -> tuple[list[int], Span]:
        """Make the ids before the last reply equal those of its prompt alone, and return them with the reply's span.

        They can differ, as when the newline that ends a prompt and the one that starts a reply become one token.
        """
        prompt = self._prompt_ids(text, reply[0], ids, offsets)
        _, stop = self._token_span(text, reply, offsets)
        if ids[: len(prompt)] == prompt:
            return ids, (len(prompt), stop)
        reply_ids = self.tokenizer.continuation_ids(text[slice(*reply)])
        return [*prompt, *reply_ids, *ids[stop:]], (len(prompt), len(prompt) + len(reply_ids))

    def _prompt_ids(self, text: str, length: int, ids: list[int], offsets: list[Span]) -> list[int]:
        """Return the ids of ``text[:length]``. Only what follows the last added token has to be tokenised again."""
        markers = list(self._markers.finditer(text, max(0, length - _HEADER_CHARACTERS), length))
        if markers:
            position = self._token_span(text, markers[-1].span(), offsets)[0]
            (header,) = self.tokenizer.ids([text[markers[-1].start() : length]])
            if header[0] == ids[position]:
                return ids[:position] + header
        return self.tokenizer.ids([text[:length]])[0]

    def _lay_out(self, example: Example) -> tuple[str, list[Span]]:
        """Return the example's text, and each reply's span of characters in it."""
        if example.is_rendered:
            return self._lay_out_rendered(example)
        turns = [self._prepare_turn(turn) for turn in example.turns]
        turns, tools = self._rewriter.rewrite(turns, example.tools)
        history = turns[:-1] if example.is_answered else turns
        prompt = self._generation_prompt(history, tools, self._renderer.render)
        if self._preserve_thinking and _starts_with_a_prompt(history):
            text, spans = self._with_preserved_replies(prompt, history, tools)
        else:
            text, spans = self._with_earlier_replies(prompt, history, tools)
        text = self.thinking.edit_prompt(text)
        if not example.is_answered:
            return text, spans
        reply, tail = self._last_reply(self.thinking.edit_prompt(prompt), turns, tools)
        return text + reply + tail, [*spans, (len(text), len(text) + len(reply))]

    def _prepare_turn(self, turn: Turn) -> Turn:
        turn = escape_mentioned_tags(turn)
        if turn["role"] != "assistant":
            return turn
        return self.thinking.place_reasoning(turn | {"content": strip_end_token(turn["content"], self.end)})

    def _lay_out_rendered(self, example: Example) -> tuple[str, list[Span]]:
        """Return the text and the reply's span for a row whose prompt is already in the model's chat format."""
        prompt = example.turns[0]["content"]
        start = self.tokenizer.tokenizer.bos_token
        if start and self._renderer.try_render([PROBE_PROMPT]).startswith(start) and not prompt.startswith(start):
            prompt = start + prompt
        if not example.is_answered:
            return prompt, []
        text = prompt + strip_end_token(example.turns[-1]["content"], self.end) + self.end
        return text, [(len(prompt), len(text))]

    def _generation_prompt(self, history: list[Turn], tools: Tools, render: Callable[..., str]) -> str:
        """Return the text that generation starts from. Trailing spaces are left to the reply's first token."""
        if self._has_generation_prompt:
            return render(history, tools, to_generate=True).rstrip(" ")
        return render([*history, PROBE_REPLY], tools).rpartition(PROBE_REPLY["content"])[0].rstrip(" ")

    def _with_earlier_replies(self, prompt: str, history: list[Turn], tools: Tools) -> tuple[str, list[Span]]:
        """Find the replies within a generation prompt, and end each with the end token if the template does not."""
        if not prompt:
            raise InputError(_REPLY_NOT_FOUND)
        render = partial(self._generation_prompt, tools=tools, render=self._renderer.try_render)
        text = ""
        spans = []
        done = 0
        for index, turn in enumerate(history):
            if turn["role"] == "assistant":
                with_probe = render([*history[:index], PROBE_REPLY, *history[index + 1 :]])
                opening = render(history[:index]) if self._has_generation_prompt else ""
                start = _reply_start(prompt, opening, with_probe)
                stop, ending = self._reply_stop(prompt, with_probe, history[: index + 1], tools)
                text += prompt[done:start]
                reply = prompt[max(done, start) : stop] + ending
                spans.append((len(text), len(text) + len(reply)))
                text += reply
                done = stop
        return text + prompt[done:], spans

    def _with_preserved_replies(self, last_prompt: str, history: list[Turn], tools: Tools) -> tuple[str, list[Span]]:
        """Return the generation prompt and the spans of the earlier replies in it, with their reasoning preserved.

        Each earlier reply is laid out as it was when it was the last one, after the generation prompt that it had then.
        """
        replies = [index for index, turn in enumerate(history) if turn["role"] == "assistant"]
        text = ""
        spans = []
        # Each step adds the text between two replies, and then the later reply. The last step adds only the text.
        for previous, index in zip([None, *replies], [*replies, len(history)], strict=True):
            is_last = index == len(history)
            prompt = last_prompt if is_last else self._generation_prompt(history[:index], tools, self._renderer.render)
            done = 0
            if previous is not None:
                others = [*history[:previous], PROBE_REPLY, *history[previous + 1 : index]]
                with_probe = self._generation_prompt(others, tools, self._renderer.try_render)
                done, _ = self._reply_stop(prompt, with_probe, history[: previous + 1], tools)
            text += prompt[done:]
            if not is_last:
                text = self.thinking.edit_prompt(text)
                reply, _ = self._last_reply(self.thinking.edit_prompt(prompt), history[: index + 1], tools)
                spans.append((len(text), len(text) + len(reply)))
                text += reply
        return text, spans

    def _last_reply(self, prompt: str, turns: list[Turn], tools: Tools) -> tuple[str, str]:
        """Return the last reply with its end token, as it follows the generation prompt, and the text after that."""
        with_probe = self._renderer.try_render([*turns[:-1], PROBE_REPLY], tools)
        whole = self._renderer.render(turns, tools)
        reasoning, bare = self.thinking.split(turns[-1])
        if whole.startswith(prompt) and reasoning.strip() in whole[len(prompt) :]:
            stop, ending = self._reply_stop(whole, with_probe, turns, tools)
            return whole[len(prompt) : stop] + ending, whole[stop:]

        # The template renders this reply unlike the one that it prompts for, or it drops the reasoning.
        whole = self._renderer.render([*turns[:-1], bare], tools)
        stop, ending = self._reply_stop(whole, with_probe, [*turns[:-1], bare], tools)
        answer = whole[_reply_start(whole, "", with_probe) : stop]
        return self.thinking.add_frame(reasoning, answer) + ending, whole[stop:]

    def _reply_stop(self, text: str, with_probe: str, turns: list[Turn], tools: Tools) -> tuple[int, str]:
        """Return where the last of ``turns`` stops in ``text``, and the end token to add if the template has none.

        ``with_probe`` is the same text with the probe in place of that reply.
        """
        _, probe, after = with_probe.rpartition(PROBE_REPLY["content"])
        if probe and text.endswith(after):
            ending = after.lstrip().removeprefix(self._before_end)
            marker = self._markers.match(text, len(text) - len(ending)) if self._ends_turns else None
            return (marker.end(), "") if marker else (len(text) - len(after), self.end)
        # A turn with a tool call may end differently from the probe.
        closed = self._renderer.try_render(turns, tools).rstrip()
        if "tool_calls" in turns[-1] and closed and text.startswith(closed):
            return len(closed), "" if self._ends_turns else self.end
        raise InputError(_REPLY_NOT_FOUND)


def _starts_with_a_prompt(turns: list[Turn]) -> bool:
    """Return whether the user speaks first. A greeting that opens a conversation has no generation prompt."""
    return next((turn["role"] for turn in turns if turn["role"] != "system"), None) == "user"


def _reply_start(text: str, opening: str, with_probe: str) -> int:
    """Return where a reply starts: after its generation prompt, or else where ``text`` and ``with_probe`` differ."""
    if opening and text.startswith(opening):
        return len(opening)
    before = with_probe.rpartition(PROBE_REPLY["content"])[0].rstrip(" ")
    shared = common_prefix(text, before or opening)
    if not shared:
        raise InputError(_REPLY_NOT_FOUND)
    # The texts may first differ inside a tag, as <think> and <tool_call> do. The reply then starts with that tag.
    is_within_tag = shared != before and shared.rfind("<") > shared.rfind(">")
    return shared.rfind("<") if is_within_tag else len(shared)


def _require_chat_template(literal: LiteralTokenizer) -> None:
    tokenizer = literal.tokenizer
    if not tokenizer.chat_template:
        raise InputError(
            f"data.template is 'chat', and the tokenizer of {tokenizer.name_or_path} has no chat template. "
            "Choose plain or alpaca, or name another data.tokenizer."
        )
    if not tokenizer.is_fast:
        raise InputError(
            f"The tokenizer of {tokenizer.name_or_path} gives no character offsets, which a chat template needs. "
            "Name one that has a tokenizer.json in data.tokenizer."
        )
