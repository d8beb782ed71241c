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
from tests.fuzz.judge import OTHER_SHAPE, Judge, Step
from tests.fuzz.rounding import TooFarError, with_rounding_of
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
            # Only its check tells a conversion which sizes it must fix.
            verify = seed % _VERIFIED_ONE_IN == 0 or case.converts
            try:
                _Trial(case, verify, without, with_onednn, counts).run()
            except (FaultError, TooFarError) as error:
                faults[seed] = f"{case.pipeline} {case.rounding}: {error}"
    return counts, faults


class _Trial:
    def __init__(self, case, verify, judge, onednn_judge, counts):
        self._case, self._verify, self._counts = case, verify, counts
        self._judge, self._onednn_judge = judge, onednn_judge

    def run(self):
        case, counts = self._case, self._counts
        steps, expected = self._reference(case.content)
        if not (result := self._rewrite(case.pipeline, runs=bool(steps))):
            return
        counts["graphs changed"] += not result.report.diff.identical
        counts["graphs also verified"] += self._verify
        if not steps:
            counts["graphs that TensorFlow cannot run"] += 1
        elif case.converts:
            self._judge_under_litert(result, steps, expected)
        else:
            self._judge_graph(result, case.content, steps, expected)
        if steps and case.rounding:
            lossy = self._rewrite(f"{case.pipeline} {case.rounding}", runs=True)
            reference = with_rounding_of(result.model, lossy.model, case.rounding)
            self._judge_graph(lossy, reference, *self._reference(reference))

    def _rewrite(self, pipeline, *, runs):
        """None if it is refused, as it may be."""
        try:
            result = _rewrite(self._case, pipeline, "auto" if self._verify else "off")
        except graphwright.GraphwrightError as error:
            if _is_onednn_rounding(error):
                self._counts["steps refused for oneDNN's batch norm, and judged all the same"] += 1
                return _rewrite(self._case, pipeline, "off")
            if not self._may_refuse(error, runs):
                raise FaultError(f"{error.reason}: {error}") from None
            kind = "conversions" if self._case.converts else "damaged graphs"
            self._counts[f"{kind} refused as {error.reason}"] += 1
            return None
        if not has_settled(result.report):
            raise FaultError("it did not settle")
        return result

    def _may_refuse(self, error, runs):
        if isinstance(error, graphwright.InternalError) and error.reason != "WORKER_CRASHED":
            return False
        if self._case.converts:
            is_different = isinstance(error, graphwright.ModelsDifferError)
            culprit = error.verification.difference.pass_name if is_different else ""
            return not runs or error.reason == "CANNOT_CONVERT" or "converter" in culprit
        return not runs and "damage" in self._case.kinds

    def _count_runs(self, result, steps):
        fired = {run.name for run in result.report.passes if run.changes}
        self._counts.update(f"results compared after {name}" for name in fired)
        self._counts["runs compared"] += len(steps)
        self._counts["runs compared on an empty input"] += sum(map(_is_empty, steps))

    def _judge_under_litert(self, result, steps, expected):
        answers = self._judge.run_lite(result.model, steps)
        # A file may have fixed sizes, if a warning says so.
        may_be_fixed = any("size" in warning for warning in result.report.warnings)
        for step, wanted, given in zip(steps, expected, answers, strict=False):
            if may_be_fixed and given == OTHER_SHAPE:
                continue
            self._count_runs(result, [step])
            self._counts["runs compared under LiteRT"] += 1
            if problem := _mismatch([wanted], [given]):
                raise FaultError(f"under LiteRT, {problem}")

    def _judge_graph(self, result, original, steps, expected):
        self._count_runs(result, steps)
        for judge, optimize, title in (
            (self._judge, False, "optimizers off"),
            (self._judge, True, "default settings, oneDNN off"),
            (self._onednn_judge, True, "default settings, oneDNN on"),
        ):
            if judge is self._onednn_judge and _CONVOLUTION.search(original):
                # oneDNN gives an empty convolution its input's shape, in any graph.
                count = next((n for n, step in enumerate(steps) if _is_empty(step)), len(steps))
                steps, expected = steps[:count], expected[:count]
                if not steps or _has_empty(expected):
                    continue
            problem = _mismatch(expected, self._answers(judge, result.model, steps, optimize))
            if not problem:
                continue
            if not optimize or not _mismatch(expected, self._answers(judge, original, steps, True)):
                raise FaultError(f"with {title}, {problem}")
            self._counts[f"graphs whose original is wrong too with {title}"] += 1

    def _reference(self, content):
        """The steps that a graph takes, and its answers. One that fails may leave traces."""
        steps = list(self._case.steps)
        while steps:
            answers = self._answers(self._judge, content, steps, optimize=False)
            failed = {n for n, answer in enumerate(answers) if _is_failure(steps[n], answer)}
            if not failed:
                return steps, answers
            steps = [step for number, step in enumerate(steps) if number not in failed]
        return [], []

    def _answers(self, judge, content, steps, optimize):
        """A graph is set up first, and is fed the placeholders that it still has."""
        try:
            ops = {node.name: node.op for node in v1.GraphDef.FromString(content).node}
        except DecodeError as error:
            return [str(error)] * len(steps)
        job, own = self._case.job, [name for name in ("init", "graphwright_init") if name in ops]
        setup = Step(["job/init"] if job else own[-1:], {})
        fed = {f"{name}:0" for name, op in ops.items() if op == "Placeholder"}
        steps = [Step(s.fetches, {k: v for k, v in s.feeds.items() if k in fed}) for s in steps]
        first, *answers = judge.run(content, [setup, *steps], job=job, optimize=optimize)
        return [first] * len(steps) if isinstance(first, str) else answers


def _rewrite(case, pipeline, verify):
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "values") if case.checkpoint else None
        if prefix:
            write_checkpoint(prefix, case.checkpoint)
        output = Path(folder, "model.tflite") if case.converts else None
        request = {"outputs": case.outputs, "checkpoint": prefix, "output": output}
        result = graphwright.rewrite(
            case.content, pipeline, verify=verify, target=case.target, **request
        )
        return graphwright.Result(output.read_bytes(), result.report) if output else result


def _is_onednn_rounding(error):
    """A gradient through a batch norm may be all rounding, which Adam then scales up."""
    found = isinstance(error, graphwright.ModelsDifferError) and error.verification.difference
    return found and found.pass_name == "fuse_batch_norms" and found.runtime.endswith("oneDNN on")


def _is_failure(step, answer):
    """`y` is never a vector. A call hands back one where it has lost its result."""
    return isinstance(answer, str) or (step.fetches[0] == "y:0" and np.ndim(answer[0]) == 1)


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
