"""Phrases that messages share: counts, lists of names, and suggestions."""

import difflib
from collections.abc import Iterable, Sequence
from itertools import islice

_NAMES_QUOTED = 3
# Matching is slow, and a graph may have a million names of any length.
_MAX_CANDIDATES = 20_000
_MAX_LENGTH = 200


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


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
