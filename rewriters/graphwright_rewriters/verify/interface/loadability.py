"""What keeps a loader from loading a SavedModel, or from calling it, whatever it computes."""

from __future__ import annotations

from collections.abc import Iterator

from graphwright_rewriters.formats import Model
from graphwright_rewriters.formats.bundle import Bundle
from graphwright_rewriters.formats.interface.loadable import signature_faults
from graphwright_rewriters.formats.serving import warm_up
from graphwright_rewriters.verify.state.loaded_graph import Loaded
from graphwright_rewriters.verify.verdicts import DifferentError


def check_loadable(first: Loaded, second: Loaded) -> None:
    """Raise if the second model has a fault that the first has not."""
    if not second.is_written:
        return
    found = [] if first.faults else list(second.faults)
    if faults := dict(_faults(second)):
        shared = dict(_faults(first))
        found += [fault for place, fault in faults.items() if place not in shared]
    if found:
        raise DifferentError(detail=f"the second cannot be loaded, since {found[0]}")


def names_lost_tensors(model: Model) -> bool:
    """Whether a signature names a node that the graph lacks, so that the model cannot be opened."""
    if not isinstance(model, Bundle):
        return False
    named = {name for _, *parts in model.signatures for names in parts for name in names}
    return not {name.partition(":")[0] for name in named} <= {n.name for n in model.graph_def.node}


def _faults(loaded: Loaded) -> Iterator[tuple[str, str]]:
    """Each with its place: the key of a signature, or the name of a file."""
    model = loaded.model
    if not isinstance(model, Bundle):
        return
    for key, signature in sorted(model.meta.signature_def.items()):
        if fault := next(signature_faults(loaded.graph, signature), None):
            yield key, f"its signature {key!r} {fault}"
    if loaded.warm_up_misfit:
        yield (
            warm_up.FILE_NAME,
            f"TensorFlow Serving refuses its warm-up file: {loaded.warm_up_misfit}",
        )
