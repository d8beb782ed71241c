"""What the comparison of a Keras model's export with `predict` means for a request's verdict.

The engine holds a result against the export. Only both together say that it is the model.
"""

from __future__ import annotations

from graphwright._files.keras import UNNAMED, Export
from graphwright._transport.wire import Files
from graphwright_protos.errors import ModelsDifferError, NotVerifiedError
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.options import Check
from graphwright_rewriters.support.phrases import counted

_DIFFERENT, _NOT_VERIFIED = Verification.VERDICT_DIFFERENT, Verification.VERDICT_NOT_VERIFIED


class ExportChecks:
    """They start at once, for those of the models that came from Keras."""

    def __init__(self, check: Check, *models: Files) -> None:
        exports = (model for model in models if isinstance(model, Export))
        self._pending = [(export, export.start_check(check)) for export in exports]
        self._verdicts: list[Verification] = []

    def wait(self) -> list[Verification]:
        while self._pending:
            export, pending = self._pending.pop(0)
            self._verdicts.append(_worded(pending(), export.title))
        return self._verdicts

    def withhold(self, *, is_required: bool) -> None:
        """Raises if the export leaves a request with no result."""
        for verdict in self.wait():
            message = f"There is no result. {verdict.reason}"
            if verdict.verdict == _DIFFERENT:
                raise ModelsDifferError(ErrorReason.MODELS_DIFFER, message, verdict)
            if verdict.verdict == _NOT_VERIFIED and is_required:
                raise NotVerifiedError(ErrorReason.NOT_VERIFIED, message, verdict)

    def amend(self, whole: Verification) -> None:
        """Turns a verdict on exports into one on the models."""
        doubts = [v for v in self.wait() if v.verdict in (_DIFFERENT, _NOT_VERIFIED)]
        for verdict in self.wait():
            if verdict not in doubts[:1]:
                whole.notes.extend([*verdict.notes, verdict.reason])
        if not doubts:
            return
        doubt = doubts[0]
        is_wrong = doubt.verdict == _DIFFERENT
        if is_wrong and len(doubts) == 1 and whole.verdict == Verification.VERDICT_EQUIVALENT:
            whole.CopyFrom(doubt)  # The other model agrees with the wrong export.
        elif whole.verdict == _NOT_VERIFIED or (whole.verdict == _DIFFERENT and not is_wrong):
            whole.notes.append(doubt.reason)
        else:
            whole.notes.append(f"Held against the export: {whole.reason}")
            whole.verdict, whole.reason = _NOT_VERIFIED, doubt.reason
            whole.interrupted = doubt.interrupted
            whole.ClearField("difference")


def _worded(verdict: Verification, title: str) -> Verification:
    export = f"The export of {title.lower() if title == UNNAMED else title}"
    if verdict.verdict == _DIFFERENT:
        verdict.reason = f"{export} does not give what Keras predicts. {verdict.reason}"
    elif verdict.verdict == _NOT_VERIFIED:
        verdict.reason = f"{export} was not compared with Keras, since {verdict.reason}"
    else:
        real = f", {verdict.sample_trials} on real samples" if verdict.sample_trials else ""
        trials = counted(verdict.trials, "trial")
        verdict.reason = f"{export} gave what Keras predicts in {trials}{real}."
    return verdict
