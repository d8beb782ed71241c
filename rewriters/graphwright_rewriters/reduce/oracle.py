"""Whether a candidate still shows the problem. Each is tried in a process that may crash."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from graphwright_protos.errors import (
    GraphwrightError,
    InternalError,
    InvalidInputError,
    ModelsDifferError,
)
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form, Sample
from graphwright_rewriters import engine
from graphwright_rewriters.formats import Files
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.isolation.supervisor import (
    CrashedError,
    MemoryLimitError,
    Process,
    Role,
    StoppedError,
)
from graphwright_rewriters.options import Options
from graphwright_rewriters.pipeline.plugins import load_plugins
from graphwright_rewriters.reduction import Order
from graphwright_rewriters.support.disk_space import lack_of_space

_Result = TypeVar("_Result")
_DIFFERS = "MODELS_DIFFER"
# Any other refusal is of the request, and no smaller graph would explain it.
_REFUSALS_OF_NODES = ("CANNOT_LOWER", "INVALID_NODE")
_EXCEPTION = re.compile(r"\b[A-Z]\w*(?:Error|Exception)\b")
_CANDIDATE_SECONDS = 30
_MAX_SECONDS = 1800


class Symptom(NamedTuple):
    kind: tuple[str, ...]
    """What stays the same as the graph shrinks: the reason, the pass and any exception."""
    problem: str
    suspects: list[str]
    """Names that it points to."""
    sample: bytes = b""


class Witness(NamedTuple):
    """A graph that shows the problem, with no flag but its sample."""

    model: GraphModel
    problem: str
    suspects: list[str]
    sample: bytes


class Oracle:
    def __init__(self, order: Order) -> None:
        self.options, self._plugins = order.options, order.plugins
        self._process: Process | None = None
        self._wanted: tuple[str, ...] = ()

    def close(self) -> None:
        if self._process:
            self._process.stop()
        self._process = None

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        if self._process is None or self._process.fault:
            self.close()
            self._process = Process(Role("gw-worker"))
            self._process.call(load_plugins, self._plugins, seconds=_MAX_SECONDS)
        return self._process.call(function, *arguments, seconds=_MAX_SECONDS)

    def learn(self, files: Files) -> Symptom:
        """Find the problem of the whole model, which every candidate then has to show."""
        symptom = self._symptom(files, self.options)
        if symptom is None:
            raise InvalidInputError(
                ErrorReason.INVALID_OPTION,
                "The pipeline neither fails nor differs on this model, so there is nothing to "
                "reduce. Give the options of the rewrite that did, such as `check.samples` and "
                "`outputs`.",
            )
        self._wanted = symptom.kind
        return symptom

    def witness(self, model: GraphModel, sample: bytes) -> Witness | None:
        options = Options(
            pipeline=self.options.pipeline,
            target=self.options.target,
            verify="auto" if self._wanted[0] == _DIFFERS else "off",
            check=self.options.check,
        ).with_check(
            samples=[Sample(name="the input", npz=sample)] if sample else [],
            shapes={},
            hold={},
            max_seconds=self.options.check.max_seconds or _CANDIDATE_SECONDS,
        )
        try:
            found = self._symptom(model.save(Form.FORM_BINARY), options)
        except GraphwrightError:
            return None
        if found is None or found.kind != self._wanted:
            return None
        return Witness(model, found.problem, found.suspects, found.sample)

    def _symptom(self, files: Files, options: Options) -> Symptom | None:
        try:
            return self.call(_try, files, options.with_check(keep_difference=True))
        except (CrashedError, MemoryLimitError):
            return Symptom(("crash",), "The process that runs the pipeline crashes.", [])
        except StoppedError as error:
            raise InternalError(ErrorReason.INTERNAL_ERROR, f"The pipeline {error}.") from None


def _try(files: Files, options: Options) -> Symptom | None:
    stages = ["start"]
    try:
        engine.rewrite(files, options, stages.append)
    except ModelsDifferError as error:
        found = error.verification.difference
        suspects = [found.first_node, found.output]
        return Symptom((_DIFFERS, found.pass_name), str(error), suspects, found.sample)
    except Exception as error:  # A fault of a pass may be of any kind.
        is_known = isinstance(error, GraphwrightError)
        reason = error.reason if isinstance(error, GraphwrightError) else ""
        is_fault = (not is_known or isinstance(error, InternalError)) and not lack_of_space(error)
        if stages[-1] in ("start", "load") or not (is_fault or reason in _REFUSALS_OF_NODES):
            raise
        problem = str(error) if is_known else f"The stage {stages[-1]} fails with {error!r}."
        kind = reason, stages[-1], *_EXCEPTION.findall(problem)[:1]
        return Symptom(kind, problem, re.findall("'([^']+)'", problem))
    return None


def node_count(model: GraphModel) -> int:
    graph_def = model.graph_def
    return len(graph_def.node) + sum(len(body.node_def) for body in graph_def.library.function)
