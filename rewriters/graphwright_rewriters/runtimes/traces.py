"""Where the time of a call goes, from the runtime's own profiler."""

from __future__ import annotations

import heapq
import itertools
import re
import shutil
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

from graphwright_protos.v1.report_pb2 import Cost

_FOLDER = "trace"
_LISTED = 20
# Some time after this many runs, TensorFlow finds a node cheap and stops tracing it.
_LEAST_TRACED_RUNS = 80
_NODE_AND_OP = re.compile(r"([^\s:]+):([A-Z_]\w*)")


@dataclass
class Event:
    """One run of a node. Its time leaves out that of the nodes which ran inside it."""

    node: str
    op: str
    seconds: float


def under_tensorflow(run: Callable[[], object]) -> list[Event]:
    options = tf.profiler.experimental.ProfilerOptions(python_tracer_level=0, device_tracer_level=0)
    shutil.rmtree(_FOLDER, ignore_errors=True)
    with tf.profiler.experimental.Profile(_FOLDER, options):
        run()
    return _recorded()


def under_jax(run: Callable[[], object]) -> list[Event]:
    import jax

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(_FOLDER, profiler_options=options):
        run()
    return _recorded()


def costs(
    events: Iterable[Event], calls: int, first_call: Iterable[Event] = ()
) -> tuple[list[Cost], list[Cost]]:
    """The costliest ops and nodes. A loop's cheap ones are traced only in the first call."""
    times = {key: (found, len(found) / calls) for key, found in _by_node(events).items()}
    traced = {node: runs for (node, _), (_, runs) in times.items() if runs > _LEAST_TRACED_RUNS}
    for key, found in _by_node(first_call).items():
        late, runs = times.get(key, ([], 0))
        if len(found) >= 2 and runs < len(found):
            steadiest = min(late or found, found, key=statistics.median)
            times[key] = steadiest, _iterations(key[0], len(found), traced)
    nodes, ops = [], dict[str, Cost]()
    for (node, op), (found, runs) in times.items():
        # With a mean, a node whose thread was once set aside would seem the costliest.
        seconds = runs * statistics.median(found)
        looped = seconds * (runs >= 2)
        nodes.append(Cost(node=node, op=op, runs=runs, seconds=seconds, loop_seconds=looped))
        total = ops.setdefault(op, Cost(op=op))
        total.runs += runs
        total.seconds += seconds
        total.loop_seconds += looped
    whole = sum(cost.seconds for cost in nodes) or 1
    for cost in (*nodes, *ops.values()):
        cost.share = cost.seconds / whole
    return _costliest(ops.values()), _costliest(nodes)


def _by_node(events: Iterable[Event]) -> dict[tuple[str, str], list[float]]:
    times = defaultdict(list)
    for event in events:
        times[event.node, event.op].append(event.seconds)
    return times


def _iterations(node: str, seen: int, traced: Mapping[str, float]) -> float:
    """A node that may have gone on unseen runs as often as the one with the most similar name."""
    others = [name for name, runs in traced.items() if runs > seen > _LEAST_TRACED_RUNS]
    nearest = max(others, key=lambda name: _shared_scopes(name, node), default=None)
    return traced[nearest] if nearest else seen


def _shared_scopes(*names: str) -> int:
    scopes = zip(*(name.split("/") for name in names), strict=False)
    return len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, scopes)))


def _costliest(found: Iterable[Cost]) -> list[Cost]:
    return heapq.nlargest(_LISTED, found, key=lambda cost: cost.seconds)


def _recorded() -> list[Event]:
    spaces = (XSpace.FromString(path.read_bytes()) for path in Path(_FOLDER).rglob("*.xplane.pb"))
    planes = (plane for space in spaces for plane in space.planes)
    return [event for plane in planes for line in plane.lines for event in _on_thread(plane, line)]


def _on_thread(plane: Any, line: Any) -> Iterator[Event]:
    open_events: list[tuple[int, Event]] = []
    for span in sorted(line.events, key=lambda span: (span.offset_ps, -span.duration_ps)):
        stats = (plane.stat_metadata[stat.metadata_id].name for stat in span.stats)
        if names := _names(plane.event_metadata[span.metadata_id].name, stats):
            event = Event(*names, span.duration_ps * 1e-12)
            while open_events and open_events[-1][0] <= span.offset_ps:
                open_events.pop()
            for _, outer in open_events[-1:]:
                outer.seconds = max(outer.seconds - event.seconds, 0)
            open_events.append((span.offset_ps + span.duration_ps, event))
            yield event


def _names(name: str, stats: Iterable[str]) -> tuple[str, str] | None:
    """Those of the node and its op, if the event is the run of one."""
    if "hlo_op" in stats:
        return name, "XLA " + ("fusion" if "fusion" in name else re.split("[._]", name)[0])
    match = _NODE_AND_OP.fullmatch(name)
    if not match or match[2] in ("_Arg", "_Retval", "_SOURCE"):
        return None
    return match[1], match[2]
