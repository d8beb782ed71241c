"""A model as its loader leaves it: with what its own files hold, and nothing else."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from functools import cached_property

from tensorflow.core.framework.types_pb2 import DT_RESOURCE

from graphwright_rewriters.analysis.effects import (
    ANY,
    SCRATCH_ATTR,
    EffectAnalysis,
    Resource,
    resource_made_by,
)
from graphwright_rewriters.analysis.tables import table_initializers
from graphwright_rewriters.formats.bundle import Bundle
from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.interface import references
from graphwright_rewriters.formats.interface.loadable import signature_faults
from graphwright_rewriters.formats.serving import warm_up
from graphwright_rewriters.formats.state.checkpoint import RestoredState, read_checkpoint
from graphwright_rewriters.formats.state.completeness import absent_assets
from graphwright_rewriters.formats.state.embed import (
    ASSET_READERS,
    crossed_assets,
    embed_assets,
    embed_tables,
)
from graphwright_rewriters.graph import Graph, Node, Tensor
from graphwright_rewriters.graph.traits import VARIABLE_OPS, Effect, effect_of
from graphwright_rewriters.graph.walk import ancestors, reach
from graphwright_rewriters.isolation.allowlist import is_allowed
from graphwright_rewriters.isolation.sanitize import forbidden_nodes, harmless_modules
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.verify.state.advice import inputs_in_place_of
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError


def is_state(node: Node) -> bool:
    """Whether a node stands for something that lasts from one run to the next."""
    if SCRATCH_ATTR in node.proto.attr:
        return False
    is_capture = node.op in ("Placeholder", "_Arg") and Tensor(node).dtype == DT_RESOURCE
    return is_capture or node.op in VARIABLE_OPS or "HashTable" in node.op


class LoadedModel:
    """It edits the graph. Its analyses are of the graph as it stands when they are first used."""

    def __init__(
        self,
        model: GraphModel,
        graph: Graph,
        label: str,
        *,
        is_written: bool,
        files_nearby: Files,
    ) -> None:
        """A model that is not written is on its way to a runtime that sets it up by itself.

        `files_nearby` are those that a graph finds by their paths, and does not carry with it.
        """
        self.model, self.graph, self.label = model, graph, label
        self.is_written = is_written
        self.restored = RestoredState()
        self.faults: list[str] = []
        """Why a loader would refuse the model."""
        self.crossed_assets: set[tuple[str, str]] = set()
        self.foreign_ops: Collection[str] = ()
        """Those that it may have though TensorFlow lacks them."""
        self.warm_up_calls: list[warm_up.SessionRun] = []
        self.warm_up_misfit = ""
        """Why the model server would refuse its warm-up file without running it."""
        init = graph.main.get(references.INIT_OP)
        self.has_values = bool(init and any(map(_assigns, init.controls)))
        """Whether the model's files are meant to hold its variables' values."""
        self.is_sealed = False
        """Whether a loader alone sets the model up, so that nobody runs an initializer by hand."""
        self.read_counters: list[Node] = []
        """The variables that count what is read from the stand-ins for its iterators."""
        self.variable_kinds: dict[str, Hashable] = {}
        """Of a step's variables, those of one kind have updates in one unit."""
        self.exchanges: set[Node] = set()
        """The queues' ops that stand in for its collective ops."""
        self._setup = [[init] if init else []]
        if isinstance(model, Bundle):
            self._load_meta_graph(model, files_nearby)
        elif files_nearby:
            embed_assets(graph, {}, files_nearby)

    def _load_meta_graph(self, model: Bundle, files_nearby: Files) -> None:
        graph, assets = self.graph, references.assets(model.meta)
        self.restored = read_checkpoint(graph, model)
        self.has_values = bool(model.checkpoint_files)
        self.is_sealed = self.is_written and model.saved_model is not None
        graph.variables = self.restored.variables
        embed_assets(
            graph, assets, {**({} if self.is_sealed else files_nearby), **model.other_files}
        )
        self.crossed_assets = crossed_assets(graph, model.meta)
        init_ops = references.setup_ops(model.meta)
        found = [tensor.node for name in init_ops if (tensor := graph.main.find_tensor(name))]
        self._setup = [embed_tables(graph, self.restored.tables), found]
        if self.is_sealed and warm_up.FILE_NAME in model.other_files:
            content = model.other_files[warm_up.FILE_NAME]
            try:
                self.warm_up_calls = warm_up.calls(content, model.meta.signature_def)
            except warm_up.MisfitError as error:
                self.warm_up_misfit = str(error)
        self.faults += self.restored.unreadable.values()
        if self.restored.missing:
            self.faults.append(f"its checkpoint lacks {quoted(list(self.restored.missing))}")
        named = [*init_ops, *[model.meta.saver_def.restore_op_name] * self.has_values, *assets]
        if lost := [name for name in named if name and not graph.main.find_tensor(name)]:
            self.faults.append(f"its loader needs {quoted(lost)}, which its graph lacks")
        absent = sorted(set(absent_assets(model).values()))
        if absent and self.is_sealed and any(graph.with_op(*ASSET_READERS)):
            self.faults.append(f"it lacks the asset {quoted(absent)}")

    @cached_property
    def forbidden(self) -> dict[Node, None]:
        return forbidden_nodes(self.graph, self._vetted)

    @cached_property
    def _vetted(self) -> set[Node]:
        return self.exchanges.union(harmless_modules(self.graph))

    @cached_property
    def effects(self) -> EffectAnalysis:
        return EffectAnalysis(self.graph)

    @cached_property
    def writers(self) -> list[Node]:
        """The nodes that write to a variable or a table."""
        lasting = {ANY, *(resource_made_by(node) for node in self.graph.main if is_state(node))}
        return [node for node in self.graph.main if self.effects.of(node).writes & lasting]

    def forget_analyses(self) -> None:
        """Have them made again, after an edit."""
        for name in ("forbidden", "effects", "writers"):
            vars(self).pop(name, None)

    def first_forbidden(self, nodes: Collection[Node]) -> Node:
        """A node that may not run, among these or in the functions that they call."""
        outer = next(node for node in nodes if node in self.forbidden)
        inner = (node for node in self.graph.with_bodies([outer])[1:] if not is_allowed(node))
        return next((node for node in inner if node not in self._vetted), outer)

    def draws_randomly(self, nodes: Collection[Node]) -> bool:
        return any(effect_of(node.op) == Effect.RANDOM for node in self.graph.with_bodies(nodes))

    def setup_for(self, needed: Collection[Node]) -> list[list[Node]]:
        """The ops to run before these nodes can, once the variables are restored, in stages."""
        stages = [_members(groups) for groups in self._setup]
        if not self.is_sealed:
            covered = ancestors(node for stage in stages for node in stage)
            stages.append([n for n in table_initializers(self.graph, needed) if n not in covered])
        in_use = self._resources(needed) if any(stages) else set()
        stages = [
            [step for step in stage if self._is_run(step, needed, in_use)] for stage in stages
        ]
        return [stage for stage in stages if stage]

    def _is_run(self, step: Node, needed: Collection[Node], in_use: set[Resource]) -> bool:
        nodes = reach([step], Node.predecessors)
        matters = not in_use.isdisjoint(self._resources(nodes))
        if not any(node in self.forbidden for node in nodes):
            return matters or self.is_sealed
        if not matters:
            return False
        culprit = self.first_forbidden(nodes)
        filled = self._resources(nodes)
        lookups = {n: None for n in needed if not filled.isdisjoint(self.effects.of(n).reads)}
        advice = "Export the model with those values in it, or as an asset."
        if culprit.op in ASSET_READERS and isinstance(self.model, Bundle):
            advice = "Put the file that it reads beside the model."
        if flag := inputs_in_place_of(lookups, needed):
            advice += f" Or check the rest with {flag}."
        raise UnverifiableError(
            f"A table or variable is filled by {culprit.label!r}, and {culprit.op} is never run. "
            + advice
        )

    def _resources(self, nodes: Collection[Node]) -> set[Resource]:
        found: set[Resource] = set()
        for node in nodes:
            effects = self.effects.of(node)
            found.update(effects.reads, effects.writes, *map(self.effects.resources, node.inputs))
        return found


def check_loadable(first: LoadedModel, second: LoadedModel) -> None:
    """Raise if a loader would refuse the second model, for a fault that the first has not."""
    if not second.is_written:
        return
    found = [] if first.faults else list(second.faults)
    if faults := _signature_faults(second):
        shared = _signature_faults(first)
        found += [fault for key, fault in faults.items() if key not in shared]
    if second.warm_up_misfit and not first.warm_up_misfit:
        found.append(f"TensorFlow Serving refuses its warm-up file: {second.warm_up_misfit}")
    if found:
        raise DifferentError(detail=f"the second cannot be loaded, since {found[0]}")
    # Assets are embedded as a session binds them, so no run would show this.
    for in_session, in_python in sorted(first.crossed_assets ^ second.crossed_assets)[:1]:
        raise DifferentError(
            detail=f"in one of them alone, Python reads the asset {in_python!r} where a session "
            f"reads {in_session!r}"
        )


def _signature_faults(loaded: LoadedModel) -> dict[str, str]:
    signatures = loaded.model.meta.signature_def if isinstance(loaded.model, Bundle) else {}
    return {
        key: f"its signature {key!r} {fault}"
        for key, signature in sorted(signatures.items())
        if (fault := next(signature_faults(loaded.graph, signature), None))
    }


def _assigns(node: Node) -> bool:
    return node.op.startswith("Assign")


def _members(groups: list[Node]) -> list[Node]:
    """The ops that these stand for, without the `NoOp`s that group them."""
    nodes = reach(groups, lambda node: node.controls if node.op == "NoOp" else ())
    return [node for node in nodes if node.op != "NoOp"]
