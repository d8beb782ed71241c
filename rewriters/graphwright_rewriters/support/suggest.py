"""Suggestions for a name that was not found."""

import difflib
from collections.abc import Iterable
from itertools import islice

# Matching is slow, and a graph may have a million names of any length.
_MAX_CANDIDATES = 20_000
_MAX_LENGTH = 200


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append that gives the nearest known name, or nothing if none is near."""
    candidates = [other for other in islice(known, _MAX_CANDIDATES) if len(other) <= _MAX_LENGTH]
    nearest = difflib.get_close_matches(name[:_MAX_LENGTH], candidates, n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
