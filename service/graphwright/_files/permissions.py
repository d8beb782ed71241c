"""Who may read what is written: whoever could read what it replaces, or else its inputs."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from graphwright._files.urls import Place


class Access(NamedTuple):
    """The limits that some inputs put on a file that is made from them."""

    groups: frozenset[int | None] = frozenset()
    """For each input that not everyone may read, the group that may, if one does."""
    folder: Place | None = None
    """Where the inputs lie that are carried over under their own names."""

    def within(self, inputs: Iterable[Place]) -> Access:
        """The same limits, and those of more inputs."""
        groups = set(self.groups)
        for path in inputs:
            if isinstance(path, Path) and path.exists():
                status = path.stat()
                others = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
                if not status.st_mode & others:
                    groups.add(status.st_gid if status.st_mode & others << 3 else None)
        return self._replace(groups=frozenset(groups))

    def apply(self, new: Path, place: Path, name: str | None = None) -> None:
        """Set the mode of a draft that is to go to a place, with this name in its result."""
        if place.exists():
            inherit(new, place)
        elif isinstance(self.folder, Path) and name is not None:
            original = self.folder / name
            if original.is_file() and (runs := original.stat().st_mode & 0o111):
                mode = stat.S_IMODE(new.stat().st_mode)
                new.chmod(mode | runs & mode >> 2)  # A script stays one, for those who may read it.
            self.within([original, *(self.folder / up for up in Path(name).parents)]).limit(new)
        else:
            self.limit(new)

    def limit(self, new: Path) -> None:
        if self.groups:
            status = new.stat()
            barred = 0o007 if self.groups == {status.st_gid} else 0o077
            new.chmod(stat.S_IMODE(status.st_mode) & ~barred)


UNLIMITED = Access()


def inherit(new: Path, old: Path) -> None:
    """Take over the owner, as far as this user may, the mode and any access control list."""
    status = old.stat()
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(new, *owner)
    drafted, mode = new.stat(), stat.S_IMODE(status.st_mode)
    if drafted.st_gid != status.st_gid:  # The old group's rights are not for another.
        mode &= ~0o070 | mode << 3
    with contextlib.suppress(OSError):  # Not every file system keeps all of these.
        shutil.copystat(old, new)
        os.utime(new, ns=(drafted.st_atime_ns, drafted.st_mtime_ns))
    if stat.S_IMODE(new.stat().st_mode) != mode:
        new.chmod(mode)
