"""The tokenizer's own chat template, and where its replies lie."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from lightning_lora.datamodules.formatting.example import REASONING, Example, Turn
from lightning_lora.datamodules.formatting.templates.base import Dialogue, end_token, without
from lightning_lora.datamodules.formatting.templates.framing import marker_pattern
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer, Span
from lightning_lora.datamodules.formatting.templates.rendering import STAND_IN, USER, Renderer, Tools, shared_start
from lightning_lora.datamodules.formatting.templates.rewriting import PROBE_CALL, Rewriter
from lightning_lora.datamodules.formatting.templates.thinking import SWITCH, THOUGHT, find_thinking, with_hidden_tags
from lightning_lora.errors import InputError

_HEADER_CHARACTERS = 100
_NOT_SHOWN = (
    "the chat template does not show where the response lies. Set data.template to plain, or name another "
    "data.tokenizer."
)


class ChatTemplate:
    """Lays out a conversation as the template's generation prompt, followed by the last reply.

    So training starts that reply from the very tokens that generation does. Replies are found by rendering the
    conversation with a stand-in for each. Their text is never searched for, since a prompt may hold it too.

    Args:
        tokenizer: It has the template.
        arguments: What the template is given besides the messages.
        preserve_thinking: Lay out every earlier reply as it was when it was the last. Reasoning models' templates
            otherwise strip it of its frame, so that it would be trained after a prompt that generation never gives.

    Attributes:
        thinking: How the template frames reasoning.
    """

    def __init__(
        self, tokenizer: LiteralTokenizer, arguments: Mapping[str, Any] | None = None, preserve_thinking: bool = False
    ) -> None:
        _require_chat_template(tokenizer)
        self._preserve_thinking = preserve_thinking
        self.tokenizer, self._arguments = tokenizer, dict(arguments or {})
        self._renderer = Renderer(tokenizer.tokenizer, self._arguments)
        self._markers = marker_pattern(tokenizer.tokenizer)
        self._variants: dict[str, ChatTemplate] = {}

        opening = self._renderer.attempt([USER], to_generate=True)
        self._has_generation_prompt = opening != self._renderer.attempt([USER])
        prompt = self._prompt([USER], (), self._renderer.attempt)
        self.thinking = find_thinking(prompt, self._renderer.attempt, self._arguments.get(SWITCH))
        self._rewriter = Rewriter.for_template(self._renderer)

        after = self._renderer.attempt([USER, STAND_IN]).rpartition(STAND_IN["content"])[2]
        marker = self._markers.match(after.lstrip())
        # A token that also closes reasoning cannot end a reply. Where another follows it, that one does.
        following = (
            self._markers.match(marker.string, marker.end()) if marker and marker[0] in self.thinking.closing else None
        )
        self._before_end, marker = (marker[0], following) if marker and following else ("", marker)
        self._ends_turns = marker is not None
        self.end = marker[0] if marker else end_token(tokenizer.tokenizer)
        self.terminator = tokenizer.ids([self.end])[0][-1]

    @cached_property
    def stop_ids(self) -> list[int]:
        """Some templates end a reply that calls a tool with a token of its own."""
        with suppress(InputError):
            ((ids, replies, _),) = self.dialogues([Example({}, [USER, PROBE_CALL])])
            if (last := ids[replies[-1][1] - 1]) in self.tokenizer.tokenizer.added_tokens_decoder:
                return [self.terminator, last]
        return [self.terminator]

    def keeps_earlier_replies(self, with_reasoning: bool) -> bool:
        """Whether a reply that the conversation goes on from still follows its generation prompt, reasoning and all."""
        reply = self.thinking.placed(STAND_IN | {REASONING: THOUGHT}) if with_reasoning else STAND_IN
        first = self.thinking.edited(self._prompt([USER], (), self._renderer.attempt))
        second = self._prompt([USER, reply, USER], (), self._renderer.attempt)
        first_ids, second_ids = self.tokenizer.ids([first, second])
        is_prefix = second_ids[: len(first_ids)] == first_ids
        return not second or (is_prefix and (THOUGHT in second or not with_reasoning))

    def takes(self, argument: str) -> bool:
        """Whether an argument of this name has any effect."""
        can_be_switched = self.thinking.is_open or self.thinking.is_closed
        return (argument == SWITCH and can_be_switched) or self._renderer.takes(argument)

    def dialogues(self, examples: Sequence[Example]) -> list[Dialogue]:
        laid_out = [self._variant(example)._laid_out(example) for example in examples]
        encodings = self.tokenizer(
            [text for text, _ in laid_out], add_special_tokens=False, return_offsets_mapping=True
        )
        dialogues = []
        for example, (text, spans), encoding in zip(examples, laid_out, encodings, strict=True):
            ids, offsets = encoding["input_ids"], encoding["offset_mapping"]
            replies = [self._token_span(text, span, offsets) for span in spans]
            if self._preserve_thinking and len(spans) > example.is_answered:
                ids, replies = self._tokenized_by_turn(text, spans)
            elif example.is_answered:
                ids, replies[-1] = self._with_own_prompt(text, spans[-1], ids, offsets)
            dialogues.append(Dialogue(ids, replies, text))
        return dialogues

    def source(self, example: Example) -> str:
        text, spans = self._variant(example)._laid_out(example)
        return text[: spans[-1][0]] if example.is_answered else text

    def unframed(self, generated: str, is_cut: bool) -> str:
        return self.thinking.unframed(generated.removesuffix(self._before_end), is_cut)

    def _variant(self, example: Example) -> "ChatTemplate":
        """The template with a row's own arguments, which go before those of the whole data set."""
        if not example.template_arguments:
            return self
        key = json.dumps(example.template_arguments, sort_keys=True)
        if key not in self._variants:
            arguments = {**self._arguments, **example.template_arguments}
            self._variants[key] = ChatTemplate(self.tokenizer, arguments, self._preserve_thinking)
        return self._variants[key]

    def _token_span(self, text: str, characters: Span, offsets: list[Span]) -> Span:
        """The tokens that overlap a span of characters."""
        start, stop = (self.tokenizer.offset(text, position) for position in characters)
        first = bisect_right(offsets, start, key=lambda span: span[1])
        return first, bisect_left(offsets, stop, key=lambda span: span[0])

    def _tokenized_by_turn(self, text: str, replies: list[Span]) -> tuple[list[int], list[Span]]:
        """Tokenise each reply apart from what precedes it, so that each has the prompt that generation gives it."""
        ids: list[int] = []
        spans, done = [], 0
        for start, stop in replies:
            ids += self.tokenizer.continuation_ids(text[done:start]) if ids else self.tokenizer.ids([text[:start]])[0]
            reply = self.tokenizer.continuation_ids(text[start:stop])
            spans.append((len(ids), len(ids) + len(reply)))
            ids, done = ids + reply, stop
        return ids + self.tokenizer.continuation_ids(text[done:]), spans

    def _with_own_prompt(self, text: str, reply: Span, ids: list[int], offsets: list[Span]) -> tuple[list[int], Span]:
        """Make the ids before the last reply those that its prompt has alone, and give that reply's span of them.

        They can differ, as when the newline that ends a prompt and the one that starts a reply become one token.
        """
        prompt = self._prompt_ids(text, reply[0], ids, offsets)
        stop = self._token_span(text, reply, offsets)[1]
        if ids[: len(prompt)] == prompt:
            return ids, (len(prompt), stop)
        own = self.tokenizer.continuation_ids(text[slice(*reply)])
        return [*prompt, *own, *ids[stop:]], (len(prompt), len(prompt) + len(own))

    def _prompt_ids(self, text: str, length: int, ids: list[int], offsets: list[Span]) -> list[int]:
        """The ids of ``text[:length]``. Only what follows the last added token has to be tokenised again."""
        markers = list(self._markers.finditer(text, max(0, length - _HEADER_CHARACTERS), length))
        if markers:
            position = self._token_span(text, markers[-1].span(), offsets)[0]
            (header,) = self.tokenizer.ids([text[markers[-1].start() : length]])
            if header[0] == ids[position]:
                return ids[:position] + header
        return self.tokenizer.ids([text[:length]])[0]

    def _laid_out(self, example: Example) -> tuple[str, list[Span]]:
        """The example's text, and each reply's span of characters in it."""
        turns = [
            self.thinking.placed(turn | {"content": without(turn["content"], self.end)})
            if turn["role"] == "assistant"
            else turn
            for turn in map(with_hidden_tags, example.turns)
        ]
        if example.is_rendered:
            return self._already_rendered(example)
        turns, tools = self._rewriter.rewrite(turns, example.tools)
        history = turns[:-1] if example.is_answered else turns
        prompt = self._prompt(history, tools, self._renderer.render)
        if self._preserve_thinking and _starts_with_a_prompt(history):
            text, spans = self._with_preserved_replies(prompt, history, tools)
        else:
            text, spans = self._with_earlier_replies(prompt, history, tools)
        text = self.thinking.edited(text)
        if not example.is_answered:
            return text, spans
        reply, tail = self._last_reply(self.thinking.edited(prompt), turns, tools)
        return text + reply + tail, [*spans, (len(text), len(text) + len(reply))]

    def _already_rendered(self, example: Example) -> tuple[str, list[Span]]:
        prompt, start = example.turns[0]["content"], self.tokenizer.tokenizer.bos_token
        if start and self._renderer.attempt([USER]).startswith(start) and not prompt.startswith(start):
            prompt = start + prompt
        if not example.is_answered:
            return prompt, []
        text = prompt + without(example.turns[-1]["content"], self.end) + self.end
        return text, [(len(prompt), len(text))]

    def _prompt(self, history: list[Turn], tools: Tools, render: Callable[..., str]) -> str:
        """The text that generation starts from. Spaces at its end go to the reply, whose first token takes them in."""
        if self._has_generation_prompt:
            return render(history, tools, to_generate=True).rstrip(" ")
        return render([*history, STAND_IN], tools).rpartition(STAND_IN["content"])[0].rstrip(" ")

    def _with_earlier_replies(self, prompt: str, history: list[Turn], tools: Tools) -> tuple[str, list[Span]]:
        """Find the replies within a generation prompt, and end each with the end token if the template does not."""
        if not prompt:
            raise InputError(_NOT_SHOWN)
        render = partial(self._prompt, tools=tools, render=self._renderer.attempt)
        text, spans, done = "", [], 0
        for index, turn in enumerate(history):
            if turn["role"] == "assistant":
                replaced = render([*history[:index], STAND_IN, *history[index + 1 :]])
                opening = render(history[:index]) if self._has_generation_prompt else ""
                start = _reply_start(prompt, opening, replaced)
                stop, ending = self._reply_stop(prompt, replaced, history[: index + 1], tools)
                text += prompt[done:start]
                reply = prompt[max(done, start) : stop] + ending
                spans.append((len(text), len(text) + len(reply)))
                text, done = text + reply, stop
        return text + prompt[done:], spans

    def _with_preserved_replies(self, last_prompt: str, history: list[Turn], tools: Tools) -> tuple[str, list[Span]]:
        """The generation prompt, in which each earlier reply follows the generation prompt that it once had."""
        replies = [index for index, turn in enumerate(history) if turn["role"] == "assistant"]
        text, spans = "", []
        for previous, index in zip([None, *replies], [*replies, len(history)], strict=True):
            is_last = index == len(history)
            prompt = last_prompt if is_last else self._prompt(history[:index], tools, self._renderer.render)
            done = 0
            if previous is not None:
                others = [*history[:previous], STAND_IN, *history[previous + 1 : index]]
                replaced = self._prompt(others, tools, self._renderer.attempt)
                done = self._reply_stop(prompt, replaced, history[: previous + 1], tools)[0]
            text += prompt[done:]
            if not is_last:
                text = self.thinking.edited(text)
                reply = self._last_reply(self.thinking.edited(prompt), history[: index + 1], tools)[0]
                spans.append((len(text), len(text) + len(reply)))
                text += reply
        return text, spans

    def _last_reply(self, prompt: str, turns: list[Turn], tools: Tools) -> tuple[str, str]:
        """What follows the generation prompt: the last reply with its end token, and what comes after that."""
        replaced = self._renderer.attempt([*turns[:-1], STAND_IN], tools)
        whole = self._renderer.render(turns, tools)
        reasoning, bare = self.thinking.split(turns[-1])
        if whole.startswith(prompt) and reasoning.strip() in whole[len(prompt) :]:
            stop, ending = self._reply_stop(whole, replaced, turns, tools)
            return whole[len(prompt) : stop] + ending, whole[stop:]

        # The template renders this reply unlike the one that it prompts for, or it drops the reasoning.
        whole = self._renderer.render([*turns[:-1], bare], tools)
        stop, ending = self._reply_stop(whole, replaced, [*turns[:-1], bare], tools)
        answer = whole[_reply_start(whole, "", replaced) : stop]
        return self.thinking.framed(reasoning, answer) + ending, whole[stop:]

    def _reply_stop(self, text: str, replaced: str, turns: list[Turn], tools: Tools) -> tuple[int, str]:
        """Where the last of ``turns`` stops in ``text``, and the end token if the template gives it none.

        ``replaced`` is the same text with the stand-in for that reply.
        """
        _, stand_in, after = replaced.rpartition(STAND_IN["content"])
        if stand_in and text.endswith(after):
            ending = after.lstrip().removeprefix(self._before_end)
            marker = self._markers.match(text, len(text) - len(ending)) if self._ends_turns else None
            return (marker.end(), "") if marker else (len(text) - len(after), self.end)
        # A turn with a tool call can end otherwise than the stand-in does.
        closed = self._renderer.attempt(turns, tools).rstrip()
        if "tool_calls" in turns[-1] and closed and text.startswith(closed):
            return len(closed), "" if self._ends_turns else self.end
        raise InputError(_NOT_SHOWN)


def _starts_with_a_prompt(turns: list[Turn]) -> bool:
    """A greeting that opens a conversation has no generation prompt."""
    return next((turn["role"] for turn in turns if turn["role"] != "system"), None) == "user"


def _reply_start(text: str, opening: str, replaced: str) -> int:
    """Where a reply starts in ``text``: after its generation prompt, or else where it parts from the stand-in."""
    if opening and text.startswith(opening):
        return len(opening)
    before = replaced.rpartition(STAND_IN["content"])[0].rstrip(" ")
    shared = shared_start(text, before or opening)
    if not shared:
        raise InputError(_NOT_SHOWN)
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
