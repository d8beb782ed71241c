"""Phrases that messages share: counts, lists of names, and suggestions."""

import difflib
import re
from collections.abc import Iterable, Sequence
from itertools import islice

_NAMES_QUOTED = 3
# Matching is slow, and a graph may have a million names of any length.
_MAX_CANDIDATES = 20_000
_MAX_LENGTH = 200
# The first plural of a label, with any that "and" joins to it. An op's name may stand before it.
_PLURAL = r"\b(?!(?:a|i|it|ha|wa|thi|bia|alia|axi|statu)s\b)\w*(?:[^\Ws]s)(?<!ous)\b"
_HEAD = re.compile(rf"{_PLURAL}(?! {_PLURAL})(?: (?:and|or) {_PLURAL})?")
_ENDINGS = {
    "indices": "index",
    "matrices": "matrix",
    "axes": "axis",
    "caches": "cache",
    "iases": "ias",
    "sses": "ss",
    "ches": "ch",
    "shes": "sh",
    "xes": "x",
    "ies": "y",
    "s": "",
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def tallied(count: int, label: str) -> str:
    """For a label in the plural, such as "products fused", which is how passes count changes."""
    if count == 1:
        label = _HEAD.sub(lambda head: " ".join(map(_singular, head[0].split())), label, count=1)
    return f"{count:,} {label}"


def _singular(word: str) -> str:
    ending = next((ending for ending in _ENDINGS if word.endswith(ending)), "")
    return word.removesuffix(ending) + _ENDINGS.get(ending, "")


def percent(share: float) -> str:
    """To three digits, or more where that would make it 100%."""
    return f"{100 * share:.{6 if 0.999 < share < 1 else 3}g}%" if share < 10 else f"{share:,.0%}"


def some(names: Sequence[str], total: int, shown: int = 6) -> str:
    """The first few of `total` names, and how many more there are."""
    listed = ", ".join(names[:shown])
    hidden = total - len(names[:shown])
    return f"{listed} and {hidden:,} more" if hidden else listed


def quoted(names: Sequence[str]) -> str:
    return some([repr(name) for name in names[:_NAMES_QUOTED]], len(names))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append that gives the nearest known name, or nothing if none is near."""
    candidates = [other for other in islice(known, _MAX_CANDIDATES) if len(other) <= _MAX_LENGTH]
    nearest = difflib.get_close_matches(name[:_MAX_LENGTH], candidates, n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
