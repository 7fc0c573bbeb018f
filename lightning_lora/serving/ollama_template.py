"""Turning the template that a model was trained with into Ollama's kind, which is written in Go's template language.

No template is translated. It is run on short conversations whose messages are *placeholders*, and the texts that it
puts between those are read off.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Message = dict[str, str]
Render = Callable[[list[Message]], str]
"""A function that returns the text from which the reply to a conversation is generated."""

_PLACEHOLDER = "Xqzplaceholder"


def conversation(*contents: str, system: str | None = None) -> list[Message]:
    """Return messages that alternate between the user and the assistant, after any system message."""
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


@dataclass(frozen=True)
class Separators:
    """The fixed texts that a template puts around the messages.

    Attributes:
        start: What precedes the first message if there is no system message. It includes any default system prompt.
        before_system: What precedes a system message.
        after_system: What lies between a system message and the first user message.
        before_reply: What lies between a user message and an earlier reply.
        after_reply: What lies between an earlier reply and the next user message.
        end: What follows the last user message.
    """

    start: str
    before_system: str
    after_system: str
    before_reply: str
    after_reply: str
    end: str

    @classmethod
    def of(cls, render: Render) -> "Separators | None":
        """Read the texts off a template. Return ``None`` if it leaves a message out, or shows one twice."""
        with_system = render(conversation(_PLACEHOLDER, system=_PLACEHOLDER)).split(_PLACEHOLDER)
        with_reply = render(conversation(*[_PLACEHOLDER] * 3)).split(_PLACEHOLDER)
        if len(with_system) != 3 or len(with_reply) != 4:
            return None
        start, before_reply, after_reply, end = with_reply
        return cls(start, with_system[0], with_system[1], before_reply, after_reply, end)

    def render(self, messages: Sequence[Message]) -> str:
        """Return what Ollama makes of :meth:`go_template` for a conversation that ends with a user message."""
        has_system = messages[0]["role"] == "system"
        text = self.before_system + messages[0]["content"] + self.after_system if has_system else self.start
        for index, message in enumerate(messages[has_system:]):
            if index:
                text += self.before_reply if message["role"] == "assistant" else self.after_reply
            text += message["content"]
        return text + self.end

    def go_template(self) -> str:
        """Return the template. A conversation that ends with a reply is left open, so that Ollama continues that."""
        return "\n".join(
            [
                "{{- if .System }}" + _go_text(self.before_system) + "{{ .System }}" + _go_text(self.after_system),
                "{{- else }}" + _go_text(self.start) + "{{ end }}",
                '{{- $previous := "" }}',
                '{{- range .Messages }}{{ if ne .Role "system" }}',
                '{{- if eq .Role "assistant" }}' + _go_text(self.before_reply),
                "{{- else if $previous }}" + _go_text(self.after_reply) + "{{ end }}",
                "{{- .Content }}{{ $previous = .Role }}",
                "{{- end }}{{ end }}",
                '{{- if ne $previous "assistant" }}' + _go_text(self.end) + "{{ end }}",
            ]
        )


def _go_text(text: str) -> str:
    """Return an action that prints ``text``. Nothing in the text can end the action, or the Modelfile's quotes.

    Example:
        >>> print(_go_text('"{{ .Prompt }}"\\n'))
        {{ "\\U00000022{{ .Prompt }}\\U00000022\\n" }}
    """
    escaped = re.sub(r'[^\n -~]|["\\]', lambda match: f"\\U{ord(match[0]):08x}", text)
    return '{{ "' + escaped.replace("\n", "\\n") + '" }}'
