"""Private folders in which files are made, before they are renamed into place."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".graphwright-"
_NAME = re.compile(re.escape(_PREFIX) + "[0-9a-f]{16}")
_LOCK = "lock"
_ASIDE = "aside"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def is_draft(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


@contextlib.contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """It is locked while it is in use, which tells it from that of a killed run."""
    draft = folder / (_PREFIX + secrets.token_hex(8))
    with contextlib.ExitStack() as stack:
        stack.callback(_remove, draft)
        while not _claim(draft, stack):
            pass
        yield draft


def remove_abandoned(folder: Path) -> None:
    """Remove the drafts in a folder that no running process has."""
    for draft in folder.glob(f"{_PREFIX}*"):
        if is_draft(draft.name) and not draft.is_symlink():
            with contextlib.suppress(OSError), (draft / _LOCK).open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(draft)


def swap_in(new: Path, place: Path) -> None:
    """Put a folder from a draft in the place of another, which then goes with the draft."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename and not rename(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(place), _RENAME_EXCHANGE):
        return
    # NFS cannot exchange two names in one step, and nor can other systems than Linux.
    (aside := new.parent / _ASIDE).mkdir()
    place.rename(aside / place.name)
    new.rename(place)


def _claim(draft: Path, stack: contextlib.ExitStack) -> bool:
    """Until it is locked, another run may take it for abandoned."""
    draft.mkdir(0o700, parents=True, exist_ok=True)
    try:
        lock = stack.enter_context((draft / _LOCK).open("a"))
    except FileNotFoundError:
        return False
    with contextlib.suppress(OSError):  # Where there are no locks, nobody removes it either.
        fcntl.flock(lock, fcntl.LOCK_EX)
    return (draft / _LOCK).exists()


def _remove(draft: Path) -> None:
    with contextlib.suppress(OSError):
        for old in (draft / _ASIDE).glob("*"):
            if not os.path.lexists(draft.parent / old.name):  # Nothing took its place.
                old.rename(draft.parent / old.name)
        for folder, _, _ in os.walk(draft):
            with contextlib.suppress(OSError):
                Path(folder).chmod(stat.S_IRWXU)  # A read-only folder cannot be emptied.
        shutil.rmtree(draft, ignore_errors=True)
