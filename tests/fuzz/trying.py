"""Rewrites the case of a seed as a user would, and has plain TensorFlow judge the result."""

import contextlib
import re
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

import graphwright
from tests.fuzz.cases import case_for
from tests.fuzz.judge import Judge, Step
from tests.support.graphs import has_settled, v1, write_checkpoint

_VERIFIED_ONE_IN = 20
_CONVOLUTION = re.compile(rb"Conv2D|DepthwiseConv2dNative")


class FaultError(Exception):
    pass


def try_seeds(seeds):
    """Counts of what was tried, and the fault that each failing seed showed."""
    counts, faults = Counter(), {}
    with (
        contextlib.closing(Judge(onednn=False)) as without,
        contextlib.closing(Judge(onednn=True)) as with_onednn,
    ):
        for seed in seeds:
            case = case_for(seed)
            counts.update(["graphs", *(f"graphs with {kind}" for kind in case.kinds)])
            try:
                _Trial(case, without, with_onednn, counts).run(seed % _VERIFIED_ONE_IN == 0)
            except FaultError as error:
                faults[seed] = f"{case.pipeline}: {error}"
    return counts, faults


class _Trial:
    def __init__(self, case, judge, onednn_judge, counts):
        self._case, self._counts = case, counts
        self._judge, self._onednn_judge = judge, onednn_judge

    def run(self, verify):
        case = self._case
        steps, expected = self._reference()
        try:
            result = _rewrite(case, "auto" if verify else "off")
        except graphwright.GraphwrightError as error:
            is_ours = (
                isinstance(error, graphwright.InternalError) and error.reason != "WORKER_CRASHED"
            )
            if steps or is_ours or "damage" not in case.kinds:
                raise FaultError(f"{error.reason}: {error}") from None
            self._counts[f"damaged graphs refused as {error.reason}"] += 1
            return
        self._counts["graphs changed"] += not result.report.diff.identical
        self._counts["graphs also verified"] += verify
        if not has_settled(result.report):
            raise FaultError("it did not settle")
        if not steps:
            self._counts["graphs that TensorFlow cannot run"] += 1
            return
        self._counts["runs compared"] += len(steps)
        self._counts["runs compared on an empty input"] += sum(map(_is_empty, steps))
        for judge, optimize, title in (
            (self._judge, False, "optimizers off"),
            (self._judge, True, "default settings, oneDNN off"),
            (self._onednn_judge, True, "default settings, oneDNN on"),
        ):
            if judge is self._onednn_judge and _CONVOLUTION.search(case.content):
                # oneDNN gives an empty convolution its input's shape, in any graph.
                count = next((n for n, step in enumerate(steps) if _is_empty(step)), len(steps))
                steps, expected = steps[:count], expected[:count]
                if not steps or _has_empty(expected):
                    continue
            if not (problem := _mismatch(expected, _answers(judge, result.model, steps, optimize))):
                continue
            if not optimize or not _mismatch(expected, _answers(judge, case.content, steps, True)):
                raise FaultError(f"with {title}, {problem}")
            self._counts[f"graphs whose original is wrong too with {title}"] += 1

    def _reference(self):
        """The steps that the original takes, and its answers. One that fails may leave traces."""
        steps = list(self._case.steps)
        while steps:
            answers = _answers(self._judge, self._case.content, steps, optimize=False)
            failed = {number for number, answer in enumerate(answers) if _is_failure(answer)}
            if not failed:
                return steps, answers
            steps = [step for number, step in enumerate(steps) if number not in failed]
        return [], []


def _rewrite(case, verify):
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "values") if case.checkpoint else None
        if prefix:
            write_checkpoint(prefix, case.checkpoint)
        return graphwright.rewrite(
            case.content, case.pipeline, outputs=case.outputs, checkpoint=prefix, verify=verify
        )


def _answers(judge, content, steps, optimize):
    """A graph is set up first, and is fed the placeholders that it still has."""
    try:
        ops = {node.name: node.op for node in v1.GraphDef.FromString(content).node}
    except DecodeError as error:
        return [str(error)] * len(steps)
    setup = Step([name for name in ("init", "graphwright_init") if name in ops][-1:], {})
    fed = {f"{name}:0" for name, op in ops.items() if op == "Placeholder"}
    steps = [Step(s.fetches, {k: v for k, v in s.feeds.items() if k in fed}) for s in steps]
    first, *answers = judge.run(content, [setup, *steps], optimize=optimize)
    return [first] * len(steps) if isinstance(first, str) else answers


def _is_failure(answer):
    """`y0` is never a vector. A call hands back one where it has lost its result."""
    return isinstance(answer, str) or np.ndim(answer[0]) == 1


def _is_empty(step):
    return not step.feeds["x:0"].size


def _has_empty(answers):
    return any(np.size(value) == 0 for answer in answers for value in answer)


def _mismatch(expected, actual):
    for number, (wanted, given) in enumerate(zip(expected, actual, strict=False)):
        if isinstance(given, str):
            return f"run {number} fails: {given}"
        for old, new in zip(wanted, given, strict=True):
            if np.shape(old) != np.shape(new):
                return f"run {number} gives the shape {np.shape(new)}, not {np.shape(old)}"
            if old is None:
                continue
            # TensorFlow's fused kernels do not pass NaN on.
            finite = np.isfinite(old)
            scale = np.max(np.abs(old), initial=1, where=finite)
            if not np.allclose(new[finite], old[finite], rtol=1e-3, atol=1e-3 * scale):
                return f"run {number} is off by {np.abs(new - old)[finite].max():.3g}"
    return None
