"""Comparing the outputs that one which cannot be run has kept from being compared."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from tensorflow.core.framework.types_pb2 import DT_RESOURCE, DT_VARIANT

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_rewriters.analysis.frames import LoopDepths
from graphwright_rewriters.analysis.outputs import is_leftover
from graphwright_rewriters.analysis.savers import saver_nodes
from graphwright_rewriters.graph import Graph, Tensor
from graphwright_rewriters.graph.interface import results_of
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.verify.interface.signatures import Entry, TensorNames
from graphwright_rewriters.verify.interface.trimmer import Trimmer
from graphwright_rewriters.verify.state.loaded_graph import LoadedModel

# Where all the outputs fail, so does every part. The search gives up after this much of that.
_MAX_FAILURES = 24
_SECONDS_FOR_FAILURES = 10

Compare = Callable[[Entry, float], tuple[Verification, Collection[str]]]
"""Takes an entry and its seconds. Gives the verdict, and the outputs that were compared."""


@dataclass
class Remainder:
    """An entry that is not verified."""

    entry: Entry
    verdict: Verification
    compared: set[str]
    compare: Compare
    may_split: bool
    """False where the outputs only ever run together."""


def compare_remainders(
    models: tuple[LoadedModel, LoadedModel],
    remainders: Sequence[Remainder],
    deadline: float,
    *,
    is_foreign: bool,
) -> None:
    """Each verdict becomes a difference, or says what was compared. This edits both graphs."""
    first, second = graphs = [model.graph for model in models]
    for remainder in remainders:
        remainder.entry = _spelled_out(remainder.entry, first)
    entries = [remainder.entry for remainder in remainders]
    trimmers = [] if is_foreign else list(_trimmers(models, entries))
    for done, remainder in enumerate(remainders):
        entry, freed = remainder.entry, False
        labels = [label for label in entry.first.outputs if label not in remainder.compared]
        for graph, names in zip(graphs, (entry.first, entry.second), strict=True):
            labels = [label for label in labels if graph.main.find_tensor(names.outputs[label])]
        for trimmer, graph, names in zip(
            trimmers, graphs, (entry.first, entry.second), strict=False
        ):
            tensors = dict(zip(labels, _tensors(graph, names.outputs, labels), strict=True))
            labels = [label for label in labels if not trimmer.is_lost(tensors[label])]
            freed |= any(trimmer.was_blocked(tensors[label]) for label in labels)
        is_fewer = len(labels) + len(remainder.compared) < len(entry.first.outputs)
        parts = [labels] if labels and (freed or is_fewer) else _halves(labels)
        if not remainder.may_split and (is_fewer or not freed):
            continue
        seconds = (deadline - time.monotonic()) / (len(remainders) - done)
        computes_all = is_foreign or bool(second.functions)
        if _finds_difference(remainder, parts, time.monotonic() + seconds, computes_all):
            return
        if agreed := [label for label in entry.first.outputs if label in remainder.compared]:
            note = f"{quoted(agreed)} agreed"
            if left := [label for label in entry.first.outputs if label not in agreed]:
                note += f", and {quoted(left)} could not be compared"
            elif freed:
                note += ", without the ops that are never run"
            remainder.verdict.notes.append(f"{note}.")


def _finds_difference(
    remainder: Remainder, first_parts: list[list[str]], deadline: float, computes_all: bool
) -> bool:
    """A part that cannot be compared is halved, until what spoils it is by itself."""
    entry, parts = remainder.entry, deque(first_parts)
    failures, wasted = 0, 0.0
    while parts and failures < _MAX_FAILURES and wasted < _SECONDS_FOR_FAILURES:
        labels, start = parts.popleft(), time.monotonic()
        if start >= deadline:
            break
        part = replace(
            entry,
            first=TensorNames(entry.first.inputs, {n: entry.first.outputs[n] for n in labels}),
            second=TensorNames(entry.second.inputs, {n: entry.second.outputs[n] for n in labels}),
            may_fail_elsewhere=computes_all and len(first_parts) + failures > 1,
        )
        try:
            verdict, compared = remainder.compare(part, (deadline - start) / (1 + bool(parts)))
        except InvalidInputError:  # An option names an input that these outputs do not need.
            continue
        if verdict.verdict == Verification.VERDICT_DIFFERENT:
            remainder.verdict.CopyFrom(verdict)
            return True
        remainder.compared.update(compared)
        if left := [label for label in labels if label not in compared]:
            failures += 1
            wasted += 0 if verdict.interrupted else time.monotonic() - start
            parts += _halves(left) if remainder.may_split else []
    return False


def _halves(labels: list[str]) -> list[list[str]]:
    middle = len(labels) // 2
    return [labels[:middle], labels[middle:]] if middle else []


def _spelled_out(entry: Entry, graph: Graph) -> Entry:
    """With every input and output named, so that a part of it takes the same samples."""
    if entry.key or entry.is_saved_function:
        return entry
    placeholders = map(Tensor, graph.main.with_op(*PLACEHOLDER_OPS))
    inputs = {t.name: t.name for t in placeholders if t.dtype not in (DT_RESOURCE, DT_VARIANT)}
    outputs = entry.first.outputs
    if not outputs:
        skipped = {*saver_nodes(graph), *LoopDepths.inside(graph.main)}
        ends = [n for n, _ in graph.outputs if n not in skipped and n.op not in PLACEHOLDER_OPS]
        ends = [node for node in ends if not is_leftover(node)] or ends
        outputs = {tensor.name: tensor.name for node in ends for tensor in results_of(node)}
    names = TensorNames(inputs | entry.first.inputs, outputs)
    return replace(entry, first=names, second=names)


def _trimmers(
    models: tuple[LoadedModel, LoadedModel], entries: Sequence[Entry]
) -> Iterator[Trimmer]:
    for model, side in zip(models, ("first", "second"), strict=True):
        names: list[TensorNames] = [getattr(entry, side) for entry in entries]
        yield Trimmer(
            model,
            [t for own in names for t in _tensors(model.graph, own.outputs, own.outputs)],
            [t for own in names for t in _tensors(model.graph, own.inputs, own.inputs)],
        )


def _tensors(graph: Graph, names: dict[str, str], labels: Collection[str]) -> list[Tensor]:
    return [tensor for label in labels if (tensor := graph.main.find_tensor(names[label]))]
