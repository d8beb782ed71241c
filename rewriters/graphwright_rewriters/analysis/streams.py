"""An estimate of which ops share a thread. Work too cheap to hand over stays on one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from graphwright_rewriters.graph import Node, Scope
from graphwright_rewriters.graph.walk import forward_predecessors, topological_order


@dataclass(eq=False)
class _Stream:
    cost: int = 0
    leads_to_outputs: bool = False
    nodes: list[Node] = field(default_factory=list)

    def merged_with(self, other: _Stream) -> _Stream:
        # Moving the shorter list keeps the whole within n log n.
        kept, gone = (self, other) if len(self.nodes) >= len(other.nodes) else (other, self)
        kept.cost += gone.cost
        kept.leads_to_outputs |= gone.leads_to_outputs
        kept.nodes += gone.nodes
        return kept


def find_streams(
    scope: Scope, costs: Mapping[Node, int], outputs: Collection[Node], threshold: int
) -> dict[Node, int]:
    """Each node's stream. Streams are numbered from 0, in the order that they first appear."""
    order = topological_order(scope)
    from_root: dict[Node, int] = {}
    children: defaultdict[Node | None, list[Node]] = defaultdict(list)
    for node in order:
        parent = max(forward_predecessors(node), key=from_root.__getitem__, default=None)
        from_root[node] = costs[node] + (from_root[parent] if parent else 0)
        children[parent].append(node)
    open_streams: dict[Node, _Stream] = {}
    finished: list[_Stream] = []
    for node in reversed(order):
        below = [open_streams.pop(child) for child in children.get(node, ())]
        own = _Stream(costs[node], node in outputs, [node])
        open_streams[node] = _join(own, below, threshold, finished)
    roots = [open_streams.pop(child) for child in children[None]]
    finished.append(_join(_Stream(), roots, threshold, finished))
    stream_of = {node: stream for stream in finished for node in stream.nodes}
    numbers: dict[_Stream, int] = {}
    return {node: numbers.setdefault(stream_of[node], len(numbers)) for node in order}


def _join(own: _Stream, below: list[_Stream], threshold: int, finished: list[_Stream]) -> _Stream:
    """The stream that an op continues. Its children's other streams end, and go to `finished`."""
    full: list[_Stream] = []
    cheap: _Stream | None = None
    for stream in below:
        if stream.cost < threshold:
            cheap = cheap.merged_with(stream) if cheap else stream
            if cheap.cost < threshold:
                continue
            stream, cheap = cheap, None
        full.append(stream)
    if full and not (
        cheap and cheap.leads_to_outputs and not any(s.leads_to_outputs for s in full)
    ):
        chosen = max(full, key=lambda stream: (stream.leads_to_outputs, stream.cost))
        full.remove(chosen)
        own = own.merged_with(chosen)
    finished += full
    return own.merged_with(cheap) if cheap else own
