"""Telling which spellings of a label name the same class. This module does not import torch."""

import re
import unicodedata

# These spellings of a binary class count as 1 and 0.
_OTHER_SPELLINGS = {"true": "1", "+1": "1", "false": "0"}
_WHOLE_FLOAT = re.compile(r"(?P<integer>-?\d+)\.0+")
# An underscore or a hyphen between words, or a full stop after the last word.
_LIKE_A_SPACE = re.compile(r"(?<=[^\W_])_(?=[^\W_])|(?<=[^\W\d_])(-(?=[^\W\d_])|\.$)")
# Word processors curl apostrophes and lengthen hyphens, and an emoji may come with a variation selector.
_PLAIN_CHARACTERS = str.maketrans("\u2018\u2019\u2010\u2013\u2014\u2212", "''----", "\ufe0e\ufe0f")

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
"""The usual names of the labels in a user's own items, batches and frames."""


def class_name(label: str) -> str:
    """Strip a label of white space, and read ``1.0`` as ``1``, since pandas saves a column with a gap as floats."""
    whole = _WHOLE_FLOAT.fullmatch(label.strip())
    return whole["integer"] if whole else label.strip()


def class_key(label: str) -> str:
    """Return a key that is equal for spellings of a class that differ only in case, Unicode form or spacing.

    >>> class_key("Cafe\u0301  Menu") == class_key("caf\u00e9_menu")
    True
    """
    # The category Cf has the invisible format characters, such as the zero-width space.
    visible = "".join(character for character in label if unicodedata.category(character) != "Cf")
    name = class_name(unicodedata.normalize("NFKC", visible).translate(_PLAIN_CHARACTERS))
    folded = unicodedata.normalize("NFC", name.replace("\u0130", "I").casefold())  # A Turkish dotted capital I.
    key = " ".join(_LIKE_A_SPACE.sub(" ", folded).split())
    return _OTHER_SPELLINGS.get(key, key)
