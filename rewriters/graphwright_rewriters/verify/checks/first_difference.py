"""Finding the node at which two graphs part."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from graphwright_rewriters.analysis.frames import nested_nodes
from graphwright_rewriters.graph import Node, Tensor
from graphwright_rewriters.graph.arrays import is_identical
from graphwright_rewriters.graph.attrs import REF_OFFSET
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.graph.walk import reach, topological_order
from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.runtimes.base import Request
from graphwright_rewriters.runtimes.reference import SessionRunner
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.policy import Tolerance
from graphwright_rewriters.verify.state.side import Side, is_comparable

_TENSORS_AT_FIRST, _TENSORS_A_RUN = 16, 1000
_BYTES_A_RUN = 128 << 20


def first_node_apart(pair: Pair, request: Request, roots: list[Node], seconds: float) -> str:
    """The earliest node on the way to the roots whose value differs. Empty if none is found."""
    old, new = (
        fetchable(*model, request.outputs) for model in zip(pair.sides, pair.runners, strict=True)
    )
    shared = [
        tensor for name, tensor in old.items() if name in new and new[name].dtype == tensor.dtype
    ]
    alike, apart = set(), []
    # The difference is known by now, and must outlast whatever goes wrong in looking for its place.
    with (
        contextlib.suppress(RunError, MemoryError, sandbox.CrashedError),
        sandbox.survivable("locating"),
    ):
        for tensor, ours, theirs in _side_by_side(pair.runners, request, shared, seconds):
            is_constant = tensor.node.op == "Const"
            if is_identical(ours, theirs) or not (
                is_constant or Tolerance().gap(ours, theirs).mismatch
            ):
                alike.add(tensor)
            else:
                apart.append(tensor.node)
    parted = reach(roots, lambda node: [t.node for t in node.inputs if t not in alike])
    return next((node.name for node in apart if node in parted), "")


def _side_by_side(
    runners: tuple[SessionRunner, SessionRunner],
    request: Request,
    tensors: list[Tensor],
    seconds: float,
) -> Iterator[tuple[Tensor, Array, Array]]:
    """Each run takes as many as the sizes in the last one leave room for."""
    start, count = 0, _TENSORS_AT_FIRST
    while batch := tensors[start : start + count]:
        ours, theirs = (fetch(runner, request, batch, seconds) for runner in runners)
        for runner in runners:
            runner.restart()  # A session keeps a copy of the constants for each set of fetches.
        yield from zip(batch, ours, theirs, strict=True)
        room = _BYTES_A_RUN * count // max(sum(value.nbytes for value in ours), 1)
        start, count = start + count, max(min(room, 4 * count, _TENSORS_A_RUN), 1)
        del ours, theirs


def fetch(
    runner: SessionRunner, request: Request, tensors: list[Tensor], seconds: float
) -> list[Array]:
    if runner.executable.is_random:
        runner.restart()
    return runner.look_inside(request, [(node.name, port) for node, port in tensors], seconds)


def fetchable(side: Side, runner: SessionRunner, outputs: Sequence[str]) -> dict[str, Tensor]:
    main = side.graph.main
    present = {node.name for node in runner.executable.graph_def.node}
    hidden = nested_nodes(main)
    used = {tensor for node in side.needed(outputs) for tensor in node.inputs}
    used.update(side.results[name] for name in outputs)
    used.difference_update(side.fed.values())
    return {
        tensor.name: tensor
        for node in topological_order(main)
        if node not in hidden and node.name in present
        for port, dtype in enumerate(node.output_dtypes or ())
        if (tensor := Tensor(node, port)) in used and is_comparable(tensor) and dtype < REF_OFFSET
    }
