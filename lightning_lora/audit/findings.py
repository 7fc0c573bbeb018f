"""The kinds of thing that an audit can notice about a row. This module does not import torch."""

from enum import StrEnum


class Finding(StrEnum):
    """A value of the column ``finding``. A row to which several apply gets the one that is listed first."""

    WRONG_LABEL = "wrong_label"
    """The row's class, classes or score do not fit its text."""
    CONFUSED_CLASS = "confused_class"
    """The label is wrong, and a large share of the row's true class has that same wrong label."""
    EMPTY_REPLY = "empty_reply"
    ECHOED_PROMPT = "echoed_prompt"
    """The reply repeats the prompt."""
    BOILERPLATE = "boilerplate"
    """Many unrelated prompts have this same reply."""
    MISMATCHED_REPLY = "mismatched_reply"
    """The reply belongs to another prompt."""
    CUT_REPLY = "cut_reply"
    REVERSED_PAIR = "reversed_pair"
    """The pair's chosen and rejected replies are the wrong way round."""
    IDENTICAL_REPLIES = "identical_replies"
    HARMFUL = "harmful"
    """Training on the row works against trusted answers, by its influence scores."""
    CHECKED_WRONG = "checked_wrong"
    """A person has found the row to be wrong, and has given no other label."""
    LEAK = "leak"
    """A validation or test row has nearly the same input as this training row, or the other way round."""
    CONFLICT = "conflict"
    """Another row has nearly the same input, and a different answer."""
    REPEAT = "repeat"
    """An earlier row has nearly the same input, and the same answer."""
    SKIPPED = "skipped"
    """The row was not audited, because it is not trained on. For example, it has no label."""

    @property
    def is_fault(self) -> bool:
        """Whether the finding says that the row is wrong. Exactly the flagged rows have such a finding."""
        return self not in (Finding.LEAK, Finding.CONFLICT, Finding.REPEAT, Finding.SKIPPED)
