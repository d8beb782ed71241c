"""The quick comparison of a job's step: a few consecutive ones, on ordinary batches."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import ml_dtypes
import numpy as np
from tensorflow.core.framework.types_pb2 import DT_BFLOAT16, DT_HALF

from graphwright_rewriters.analysis.shapes.rules import whole
from graphwright_rewriters.inputs.layouts import Layout
from graphwright_rewriters.inputs.trials import NORMAL_TRIALS
from graphwright_rewriters.inputs.values import Restriction
from graphwright_rewriters.runtimes.executable import state_owner
from graphwright_rewriters.verify.checks.judge import Case
from graphwright_rewriters.verify.comparisons.comparison import Comparison

_HALVES = {DT_BFLOAT16: ml_dtypes.bfloat16, DT_HALF: np.float16}
_MIN_STEPS = 2
# A job is waiting, so the last step is taken only if the one before was quicker than this.
_QUICK_SECONDS = 0.5


class StepComparison(Comparison):
    """Both models take each step from where the reference ended the last, so no error compounds.

    The first step is also run as deployed.
    """

    def _run_trials(self) -> None:
        layouts = self._find_layouts()
        if not layouts:
            return
        self._run_samples(layouts[0])
        failures: Counter[Restriction] = Counter()
        took = 0.0
        for number, index in enumerate(NORMAL_TRIALS):
            if (number >= _MIN_STEPS and took > _QUICK_SECONDS) or self._is_out_of_time(took):
                break
            start = time.monotonic()
            if done := self._try_restrictions(index, layouts[number % len(layouts)], failures):
                cases = self._counted(done)
                self._carry_on_from(cases[0])
                if not self._deployed and not self._unshown():
                    self._keep([cases])
                    self._start_deployed()
            took = time.monotonic() - start
        if self._unshown():
            self._keep(self._run_mild(layouts))
            self._start_deployed()
        self._finish_deployed()

    def _find_layouts(self) -> list[Layout]:
        """Most traces leave no size open, and then there is nothing to try."""
        shapes = {name: whole(target.shape) for name, target in self._inputs.items()}
        layout = {name: shape for name, shape in shapes.items() if shape is not None}
        is_fixed = len(layout) == len(shapes) and not self._maker.composites
        return [layout] if is_fixed else super()._find_layouts()

    def _keep(self, trials: Iterator[list[Case]] | list[list[Case]]) -> None:
        """Under mixed precision, TensorFlow's optimizers move the places where a step rounds."""
        casts = {node.attr("DstT") for node in self._pair.sides[0].graph.with_op("Cast")}
        coarsest = next((np.dtype(kind) for cast, kind in _HALVES.items() if cast in casts), None)
        self._cases += (replace(case, computed_in=coarsest) for cases in trials for case in cases)

    def _carry_on_from(self, case: Case) -> None:
        """Each step finds its iterators at their start again."""
        rewound = {node.name for node in self._pair.sides[0].loaded.read_counters}
        self._pair.state = {
            key: value
            for key, value in case.expected.items()
            if state_owner(key) and state_owner(key) not in rewound
        }
