"""Freed memory, which the C library keeps unless it is asked."""

import ctypes


def give_back() -> None:
    """Return it to the system."""
    ctypes.CDLL(None).malloc_trim(0)
