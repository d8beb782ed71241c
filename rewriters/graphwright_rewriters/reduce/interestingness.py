"""The interestingness test: whether a graph still shows the problem, in a process of its own."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from graphwright_protos.errors import (
    GraphwrightError,
    InternalError,
    InvalidInputError,
    ModelsDifferError,
)
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form, Sample
from graphwright_rewriters import engine, formats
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
from graphwright_rewriters.support.disk_space import lack_of_space
from graphwright_rewriters.support.plugins import Plugin

_Result = TypeVar("_Result")
_DIFFERS = "MODELS_DIFFER"
# Any other refusal is of the request, and no smaller graph would explain it.
_REFUSALS_OF_NODES = ("CANNOT_LOWER", "INVALID_NODE")
_EXCEPTION = re.compile(r"\b[A-Z]\w*(?:Error|Exception)\b")
_CANDIDATE_SECONDS = 30
_MAX_SECONDS = 1800


class FailureSignature(NamedTuple):
    kind: tuple[str, ...]
    """What stays the same as the graph shrinks: the reason, the pass and any exception."""
    problem: str
    suspects: list[str]
    """Names that it points to."""
    sample: bytes = b""


class Reproducer(NamedTuple):
    """A graph that shows the problem, with no flag but its sample."""

    model: GraphModel
    failure: FailureSignature


class InterestingnessTest:
    def __init__(self, options: Options, plugins: list[Plugin]) -> None:
        self.options, self._plugins = options, plugins
        self._process: Process | None = None
        self._wanted: tuple[str, ...] = ()

    def close(self) -> None:
        if self._process:
            self._process.stop()
        self._process = None

    def rewritten(self, files: Files, options: Options, pipeline: str) -> GraphModel | None:
        """None if that fails, as it may if the problem is in one of its passes."""
        options = replace(options, pipeline=pipeline, form=Form.FORM_BINARY, verify="off")
        with contextlib.suppress(GraphwrightError, StoppedError):
            model = formats.load(self.call(engine.rewrite, files, options)[0])
            assert isinstance(model, GraphModel)
            return model
        return None

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        if self._process is None or self._process.fault:
            self.close()
            self._process = Process(Role("gw-worker"))
            self._process.call(load_plugins, self._plugins, seconds=_MAX_SECONDS)
        return self._process.call(function, *arguments, seconds=_MAX_SECONDS)

    def learn(self, files: Files) -> FailureSignature:
        """Find the problem of the whole model, which every candidate then has to show."""
        failure = self._failure(files, self.options)
        if failure is None:
            raise InvalidInputError(
                ErrorReason.INVALID_OPTION,
                "The pipeline neither fails nor differs on this model, so there is nothing to "
                "reduce. Give the options of the rewrite that did, such as `check.samples` and "
                "`outputs`.",
            )
        self._wanted = failure.kind
        return failure

    def reproduce(self, model: GraphModel, sample: bytes) -> Reproducer | None:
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
            found = self._failure(model.save(Form.FORM_BINARY), options)
        except GraphwrightError:
            return None
        return Reproducer(model, found) if found and found.kind == self._wanted else None

    def _failure(self, files: Files, options: Options) -> FailureSignature | None:
        try:
            return self.call(_try, files, options.with_check(keep_difference=True))
        except (CrashedError, MemoryLimitError):
            return FailureSignature(("crash",), "The process that runs the pipeline crashes.", [])
        except StoppedError as error:
            raise InternalError(ErrorReason.INTERNAL_ERROR, f"The pipeline {error}.") from None


def _try(files: Files, options: Options) -> FailureSignature | None:
    stages = ["start"]
    try:
        engine.rewrite(files, options, stages.append)
    except ModelsDifferError as error:
        found = error.verification.difference
        suspects = [found.first_node, found.output]
        return FailureSignature((_DIFFERS, found.pass_name), str(error), suspects, found.sample)
    except Exception as error:  # A fault of a pass may be of any kind.
        is_known = isinstance(error, GraphwrightError)
        reason = error.reason if isinstance(error, GraphwrightError) else ""
        is_fault = (not is_known or isinstance(error, InternalError)) and not lack_of_space(error)
        if stages[-1] in ("start", "load") or not (is_fault or reason in _REFUSALS_OF_NODES):
            raise
        problem = str(error) if is_known else f"The stage {stages[-1]} fails with {error!r}."
        kind = reason, stages[-1], *_EXCEPTION.findall(problem)[:1]
        return FailureSignature(kind, problem, re.findall("'([^']+)'", problem))
    return None


def node_count(model: GraphModel) -> int:
    graph_def = model.graph_def
    return len(graph_def.node) + sum(len(body.node_def) for body in graph_def.library.function)
