"""Comparing two graphs in each of the ways in which callers run them. This runs in the sandbox."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from graphwright_protos.v1.report_pb2 import Verification
from graphwright_rewriters.analysis.regions import regions_of
from graphwright_rewriters.corert.program import Program
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.interface.annotate import declare_interface
from graphwright_rewriters.formats.mlir import LoweredModel
from graphwright_rewriters.formats.tflite.model import LiteModel
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.inputs.trials import FEW_TRIALS, LONG_RUN, SHORT_RUN
from graphwright_rewriters.inputs.usage import UsageAnalysis
from graphwright_rewriters.inputs.values import ValueMaker
from graphwright_rewriters.isolation.sandbox import Budget
from graphwright_rewriters.isolation.session import run_empty_session
from graphwright_rewriters.options import Check, Options
from graphwright_rewriters.replication.expansion import expand
from graphwright_rewriters.rewriting import Rewriter
from graphwright_rewriters.runtimes import runtimes_for
from graphwright_rewriters.runtimes.base import FileRuntime
from graphwright_rewriters.runtimes.session import ShapedSession
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.verify.accuracy import Allowance
from graphwright_rewriters.verify.comparisons.comparison import Comparison, Effort
from graphwright_rewriters.verify.comparisons.converted import (
    LiteComparison,
    check_runnable,
    hand_over,
)
from graphwright_rewriters.verify.comparisons.measured import Measurement
from graphwright_rewriters.verify.comparisons.remainder import Remainder, compare_remainders
from graphwright_rewriters.verify.comparisons.sensitivity import SensitivitySearch
from graphwright_rewriters.verify.comparisons.training_step import StepComparison
from graphwright_rewriters.verify.comparisons.variants import Search
from graphwright_rewriters.verify.deployed.models import Setting
from graphwright_rewriters.verify.deployed.staging import Staging
from graphwright_rewriters.verify.interface import router
from graphwright_rewriters.verify.interface.captures import (
    stand_in_for_iterators,
    stand_in_for_tables,
)
from graphwright_rewriters.verify.interface.collectives import stand_in_for_collectives
from graphwright_rewriters.verify.interface.lite_ports import entries_in
from graphwright_rewriters.verify.interface.saved_functions import (
    python_entries,
    saved_function_entries,
)
from graphwright_rewriters.verify.interface.signatures import Entry, entries_of
from graphwright_rewriters.verify.pair import Pair
from graphwright_rewriters.verify.state.loaded_graph import LoadedModel, check_loadable
from graphwright_rewriters.verify.state.randomness import seed_alike
from graphwright_rewriters.verify.state.steps import Kind, start_of
from graphwright_rewriters.verify.state.variables import declare_captures
from graphwright_rewriters.verify.terms import Terms
from graphwright_rewriters.verify.verdicts import (
    DifferentError,
    UnverifiableError,
    combined,
    not_verified,
    verdict_of,
)

# Models up to this size get the long run of trials, and each runtime with oneDNN off and on.
_SMALL_MODEL_BYTES = 4 << 20
_SMALL_MODEL_NODES = 2_000
_EQUIVALENT = Verification.VERDICT_EQUIVALENT


def verify_graphs(
    before: GraphModel,
    after: GraphModel | LoweredModel | LiteModel,
    options: Options,
    budget: Budget,
    terms: Terms,
    search: Search | None = None,
) -> Verification:
    """Both models are this process's own copies, and are edited."""
    deadline = time.monotonic() + 0.85 * budget.seconds
    program = lite = None
    is_written = terms.is_written
    if isinstance(after, LoweredModel):
        # A lowered program comes with the very graph that it is compared with.
        program, after, is_written = after.program, before.copy(), False
    elif isinstance(after, LiteModel):
        lite, after, is_written = after, before.copy(), False
    runtimes = runtimes_for(after, options.target) if is_written else []
    with (
        Staging((before, after), runtimes, budget.seconds) as staging,
        load_graph(before.graph_def, before.weights) as first,
        load_graph(after.graph_def, after.weights) as second,
        np.errstate(all="ignore"),
    ):
        try:
            declare_interface(first, before.signatures_for(options.inputs, options.outputs))
            entries = entries_of(before, after, first, options)
            notes: list[str] = []
            if lite:
                check_runnable(lite)
                entries = entries_in(lite, entries, notes)
            if program and len(entries) > 1:
                return not_verified(
                    "A program runs all its signatures at once. Choose one with `signatures`."
                )
            models = (
                LoadedModel(
                    before, first, "the first model", is_written=not program, files_nearby={}
                ),
                LoadedModel(
                    after,
                    second,
                    "the program" if program else "the second model",
                    is_written=is_written,
                    files_nearby=before.files_nearby,
                ),
            )
            models[1].foreign_ops = terms.foreign_ops
            checker = _Checker(models, program or lite, options, terms, search, runtimes, staging)
            verdict = _compare_entries(checker, entries, budget, deadline)
            if search:
                verdict.accuracy.kept_weights.extend(search.kept)
            verdict.notes.extend(notes)
            return verdict
        except (UnverifiableError, DifferentError) as error:
            return verdict_of(error)


def _compare_entries(
    checker: _Checker, entries: list[Entry], budget: Budget, deadline: float
) -> Verification:
    first, second = models = checker.models
    foreign, options, search = checker.foreign, checker.options, checker.search
    check_loadable(first, second)
    is_whole = not (foreign or options.outputs or first.model.is_narrowed)
    saved, unreachable = saved_function_entries(first, second) if is_whole else ([], [])
    saved += [] if isinstance(foreign, LiteModel) else python_entries(second, entries)
    saved = [] if search else saved
    signatures, entries = len(entries), [*entries, *saved]
    checker.prepare()
    verdicts, remainders = {}, []
    checks = router.Router(entries, first.graph, checker.usages).checks(checker.check)
    for done, (entry, check) in enumerate(zip(entries, checks, strict=True)):
        # The saved functions get few trials each, and together as much time as a signature.
        shares = max(signatures - done, 0) + bool(saved)
        seconds = max(deadline - time.monotonic(), 0) / shares
        compare = functools.partial(checker.compare, check, budget)
        verdict, compared = compare(entry, seconds)
        verdicts[entry.title] = verdict
        for error in (*verdict.accuracy.outputs, *verdict.accuracy.held_back):
            error.signature = entry.key if len(entries) > 1 else ""
        if verdict.verdict == Verification.VERDICT_DIFFERENT:
            break
        if verdict.verdict == Verification.VERDICT_NOT_VERIFIED and not entry.is_one_call:
            remainders.append(Remainder(entry, verdict, set(compared), compare, not check.as_step))
    else:
        if remainders and not (search or isinstance(foreign, Program)):
            compare_remainders(models, remainders, deadline, is_foreign=bool(foreign))
    if len(entries) > 1:
        verdict = combined(verdicts, signatures)
    if verdict.verdict in (_EQUIVALENT, Verification.VERDICT_APPROXIMATE):
        router.require_runs(checks, [checker.failed_samples[entry.title] for entry in entries])
    is_measured = verdict.verdict == Verification.VERDICT_APPROXIMATE and not search
    has_choices = any(e.choices for part in verdicts.values() for e in part.accuracy.outputs)
    if is_measured and options.check.min_agreement is not None and not has_choices:
        return not_verified(
            "No output holds scores or labels, so `check.min_agreement` bounds nothing. Set "
            "`check.max_error` instead."
        )
    if unreachable and verdict.verdict == _EQUIVALENT:
        return not_verified(
            f"The saved function {quoted(unreachable)} has changed, and uses an object that only "
            "Python can make. To compare signatures alone, name them with `signatures`."
        )
    return verdict


@dataclass
class _Checker:
    """What the comparisons of all the entries share."""

    models: tuple[LoadedModel, LoadedModel]
    foreign: Program | LiteModel | None
    """It answers for the second model, which is then a copy of the first."""
    options: Options
    terms: Terms
    search: Search | None
    runtimes: Sequence[FileRuntime]
    staging: Staging
    failed_samples: dict[str, dict[str, str]] = field(default_factory=dict)
    """Those of each comparison, by its entry's title."""

    def prepare(self) -> None:
        """Edit both graphs so that they can be run alike."""
        models, check = self.models, self.options.check
        first, second = graphs = [model.graph for model in models]
        size = first.weights.byte_size(first.proto) + sum(
            value.nbytes for value in first.variables.values()
        )
        self.is_small = first.node_count <= _SMALL_MODEL_NODES and size <= _SMALL_MODEL_BYTES
        twins = (second.main.get(node.name) for node in first.main.pinned)
        second.main.pinned = dict.fromkeys(filter(None, twins))
        for region in [region for graph in graphs for region in regions_of(graph)]:
            expand(region, Rewriter(region.scope.graph))
        for model in models if check.as_step else ():
            _stand_in_for_job(model)
        captures = [declare_captures(graph, check) for graph in graphs]
        captured = set(itertools.chain(*captures))
        shapes = {name: shape for name, shape in check.shapes.items() if name not in captured}
        usages = UsageAnalysis(first)
        if check.as_step:
            _start_as_under_way(models, captures[0], usages, check.seed)
        self.seeding_doubts = seed_alike(first, second, check.seed)
        self.usages, self.values = usages, ValueMaker(graphs)
        self.check = replace(check, shapes=shapes)
        """Without the shapes of the variables that a step is handed."""

    def compare(
        self, check: Check, budget: Budget, entry: Entry, seconds: float
    ) -> tuple[Verification, Collection[str]]:
        """The verdict, and the outputs that were compared."""
        budget = budget._replace(seconds=seconds)
        program = self.foreign if isinstance(self.foreign, Program) else None
        trials = LONG_RUN if self.is_small and not program else SHORT_RUN
        runtimes, is_small = self.runtimes, self.is_small
        if entry.is_saved_function or check.as_step:  # Python calls these as functions.
            trials, runtimes, is_small = FEW_TRIALS, [ShapedSession(self.options.target)], True
        settings = [Setting(r, on) for r in runtimes for on in r.onednn_settings(is_small=is_small)]
        effort = Effort(trials, settings, self.staging, budget, self.terms, self.search)
        try:
            doubts = self.seeding_doubts
            pair = Pair(self.models, program, entry, self.usages, check, seconds, doubts)
            comparison = self._comparison(pair, check, effort)
        except (UnverifiableError, DifferentError) as error:
            return verdict_of(error), ()
        self.failed_samples[entry.title] = comparison.failed_samples
        try:
            return comparison.run(), comparison.compared
        finally:
            pair.restart()

    def _comparison(self, pair: Pair, check: Check, effort: Effort) -> Comparison:
        kind = StepComparison if check.as_step and not self.foreign else Comparison
        if isinstance(self.foreign, LiteModel):
            hand_over(pair, self.foreign, check)
            kind = LiteComparison
        if Allowance.of(check):
            kind = SensitivitySearch if self.search else Measurement
        return kind(pair, self.values, check, effort)


def _stand_in_for_job(model: LoadedModel) -> None:
    model.read_counters = stand_in_for_iterators(model.graph)
    model.exchanges = set(stand_in_for_collectives(model.graph))
    stand_in_for_tables(model.graph)


def _start_as_under_way(
    models: tuple[LoadedModel, LoadedModel], names: list[str], usages: UsageAnalysis, seed: int
) -> None:
    first, rng = models[0], np.random.default_rng(seed)
    variables = filter(None, map(first.graph.main.get, names))
    starts = {node.name: start_of(node, usages, rng) for node in variables}
    first.variable_kinds = {
        name: kind for name, (kind, value) in starts.items() if value.ndim and kind != Kind.OTHER
    }
    values = {name: start.value for name, start in starts.items()}
    values |= {node.name: np.zeros((), np.int32) for node in first.read_counters}
    for model in models:
        model.graph.variables = model.graph.variables | values


def start_threads() -> None:
    """Make TensorFlow start its thread pools, so that their stacks are not charged to a check."""
    run_empty_session()
