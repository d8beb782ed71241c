"""Manifests of release 0.1.0, which name the files that were written and hold no digests."""

from __future__ import annotations

import posixpath

from graphwright._batch import manifest
from graphwright._batch.placement import is_companion
from graphwright._batch.threads import in_threads
from graphwright._files.disk import modified_at, size_of
from graphwright._files.ownership import Written, digest_at, is_plain, untouched_since
from graphwright._files.urls import Place
from graphwright_protos.v1.batch_pb2 import BatchEntry
from graphwright_rewriters.support.saved_files import GRAPH_FILES


def add_digests(source: Place, target: Place) -> None:
    """This comes before the manifest is written again, since its age is part of the evidence."""
    if not any(map(_lacks_digests, manifest.entries(target))):
        return
    finished = modified_at(target / manifest.NAME)

    def upgrade(entry: BatchEntry) -> BatchEntry:
        if _lacks_digests(entry):
            known = dict(_untouched(source, target, entry, finished))
            manifest.set_written(entry, frozenset((n, known.get(n, "")) for n in entry.outputs))
        return entry

    manifest.write(target, in_threads(upgrade, manifest.entries(target)))


def _lacks_digests(entry: BatchEntry) -> bool:
    return bool(entry.outputs) and not entry.written


def _untouched(source: Place, target: Place, entry: BatchEntry, finished: float) -> Written:
    """A file is no newer than the manifest, and a copy of the input's or of the reported size."""
    old = untouched_since(finished, target, filter(is_plain, entry.outputs))
    if entry.status == BatchEntry.STATUS_FAILED:  # The original was copied, and may be mended now.
        return old
    graphs = (n for n in entry.outputs if posixpath.basename(n) in GRAPH_FILES)
    folder = f"{min(map(posixpath.dirname, graphs), key=len, default=entry.model)}/"
    sizes = {name: size_of(target / name) for name in entry.outputs if (target / name).is_file()}
    own = {n for n in sizes if not (n.startswith(folder) and is_companion(n.removeprefix(folder)))}
    totals = sum(sizes.values()), sum(sizes[name] for name in own)
    made = own if entry.report.diff.after.bytes in totals else set()
    return frozenset(
        (n, digest) for n, digest in old if n in made or digest_at(source, n) == digest
    )
