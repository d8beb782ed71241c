"""The pass manager: runs passes one after another, timing each and checking what it leaves."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from graphwright_protos.errors import InternalError, InvalidInputError
from graphwright_protos.v1.report_pb2 import PassReport
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.graph import Graph
from graphwright_rewriters.graph.check import check_edits
from graphwright_rewriters.hlo import Module
from graphwright_rewriters.hlo.check import check_module
from graphwright_rewriters.lite.file import LiteFile
from graphwright_rewriters.pipeline.history import History
from graphwright_rewriters.pipeline.plugins import describe_fault
from graphwright_rewriters.pipeline.repeat import Repeat, Step, passes_in
from graphwright_rewriters.rewriting import Log, Pass
from graphwright_rewriters.support.limits import MAX_REPEATS

IR = Graph | Module | LiteFile
Progress = Callable[[str], None]
"""Is told each stage that a request passes."""


def no_progress(stage: str) -> None:
    pass


class SkippableError(Exception):
    """A pass with `ignore_errors` has failed, and may have left the program half edited."""

    def __init__(self, step: Pass, cause: Exception) -> None:
        super().__init__(cause)
        self.step = step


def run_passes(
    program: IR,
    steps: Sequence[Step],
    progress: Progress,
    max_runs: int | None = None,
    history: History | None = None,
) -> tuple[list[PassReport], object]:
    """What each pass did, and what the last one made, if it ends the pipeline."""
    for step in passes_in(steps):
        step.survey(program)
    manager = _PassManager(program, progress, history)
    for _ in itertools.islice(manager.run(steps), max_runs):
        pass
    return manager.reports, manager.product


class _PassManager:
    def __init__(self, program: IR, progress: Progress, history: History | None) -> None:
        self.reports: list[PassReport] = []
        self.product: object = None
        self._program, self._progress, self._history = program, progress, history
        self._changes = 0
        """How many runs have changed the program."""
        self._idle_at: dict[Pass, int] = {}
        self._latest: dict[Pass, PassReport] = {}
        self._runs: Counter[Pass] = Counter()

    def run(self, steps: Iterable[Step]) -> Iterator[None]:
        """Yields after each run of a pass."""
        for step in steps:
            if isinstance(step, Repeat):
                self._runs.clear()
                yield from self._settle(step)
            else:
                self.reports.append(self._run(step))
                yield

    def _settle(self, repeat: Repeat) -> Iterator[None]:
        before = None
        while before != self._changes:
            before = self._changes
            for step in repeat.steps:
                if isinstance(step, Repeat):
                    yield from self._settle(step)
                elif self._is_due(step):
                    self._run_again(step)
                    yield

    def _is_due(self, step: Pass) -> bool:
        if self._idle_at.get(step) == self._changes or self._runs[step] >= MAX_REPEATS:
            return False
        return step not in self._latest or step.has_work(self._program)

    def _run_again(self, step: Pass) -> None:
        """A run that changes nothing joins the last one's report. Only the last declines hold."""
        earlier, report = self._latest.get(step), self._run(step)
        self._runs[step] += 1
        if earlier is not None:
            del earlier.declined[:]
        if earlier is None or report.changes:
            self.reports.append(report)
            self._latest[step] = report
        else:
            earlier.seconds += report.seconds
            earlier.declined.extend(report.declined)
        if self._runs[step] == MAX_REPEATS:
            latest = self._latest[step]
            latest.notes.append(f"It has run {MAX_REPEATS} times, and there may be more to do.")
            latest.note_count += 1

    def _run(self, step: Pass) -> PassReport:
        program, log = self._program, Log()
        self._progress(step.name)
        nodes_before = program.node_count
        start = time.perf_counter()
        try:
            _apply(program, step, log)
            seconds = time.perf_counter() - start
            _check(program, step)
        except Exception as error:
            if not step.ignore_errors or isinstance(error, MemoryError):
                raise
            raise SkippableError(step, error) from error
        if self._history:
            self._history.record(step, log)
        if log.has_changes:
            self._changes += 1
        else:
            self._idle_at[step] = self._changes
        self.product = log.product
        return log.to_report(
            name=step.name,
            seconds=seconds,
            nodes_before=nodes_before,
            nodes_after=program.node_count,
        )


def _apply(program: IR, step: Pass, log: Log) -> None:
    try:
        step.run(program, log)
    except (Exception, SystemExit) as error:
        if not step.plugin or isinstance(error, MemoryError):
            raise
        worklist = program.analyses.get(step) if isinstance(program, Graph) else None
        place = f" at {worklist.visited.label!r}" if worklist and worklist.visited else ""
        raise InternalError(
            ErrorReason.BROKEN_PASS,
            f"The pass {step.name} failed{place}, which is a fault in the plug-in "
            f"{step.plugin.origin}: {describe_fault(error)}",
        ) from error


def _check(program: IR, step: Pass) -> None:
    try:
        if isinstance(program, Graph):
            check_edits(program)
        elif isinstance(program, Module):
            check_module(program)
    except InvalidInputError as error:
        owner = f"the plug-in {step.plugin.origin}" if step.plugin else "Graphwright"
        raise InternalError(
            ErrorReason.BROKEN_PASS,
            f"The pass {step.name} broke the graph, which is a fault in {owner}. "
            f"Leave it out of the pipeline to go on. {error}",
        ) from error
