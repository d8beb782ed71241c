"""Where the work is done: on this machine, or on a server. Both are sent the same requests."""

from __future__ import annotations

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from graphwright._client.keras_verdicts import ExportChecks
from graphwright._transport.envelope import Envelope
from graphwright._transport.wire import Files
from graphwright_protos.v1 import rewriter_pb2 as messages
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Profile, Report, Verification
from graphwright_rewriters.support.plugins import Plugin

Progress = Callable[[str], None]
"""Is told each stage that a request passes."""


class Backend(ABC):
    address = ""
    """That of its server, if it has one."""
    plugins: Sequence[Plugin] = ()
    """The files that its caller named, which may hold a Keras model's own layers."""

    def rewrite(
        self, files: Files, options: messages.RewriteOptions, progress: Progress | None = None
    ) -> tuple[Files, Report]:
        request = Envelope.of(messages.RewriteRequest(options=options), files)
        # The input that shows a difference comes from a server through a stream alone.
        progress = progress or (ignore_progress if options.check.keep_difference else None)
        checked = [] if options.verify == messages.VERIFY_MODE_OFF else [files]
        exports = ExportChecks(options.check, *checked)
        head, [result] = self._call("Rewrite", request, progress)
        has_budget = options.check.HasField("max_error") or options.check.HasField("min_agreement")
        exports.withhold(is_required=has_budget or options.verify == messages.VERIFY_MODE_REQUIRE)
        exports.amend(head.report.verification)
        return result, head.report

    def inspect(self, files: Files, choice: messages.Choice) -> Inspection:
        request = Envelope.of(messages.InspectRequest(choice=choice), files)
        inspection: Inspection = self._call("Inspect", request).head.inspection
        return inspection

    def diff(self, before: Files, after: Files, choice: messages.Choice) -> Diff:
        request = Envelope.of(messages.DiffRequest(choice=choice), before, after)
        diff: Diff = self._call("Diff", request).head.diff
        return diff

    def verify(self, before: Files, after: Files, options: messages.VerifyOptions) -> Verification:
        request = Envelope.of(messages.VerifyRequest(options=options), before, after)
        exports = ExportChecks(options.check, before, after)
        verification: Verification = self._call("Verify", request).head.verification
        exports.amend(verification)
        return verification

    def profile(
        self,
        files: Files,
        other: Files,
        options: messages.ProfileOptions,
        progress: Progress | None = None,
    ) -> Profile:
        request = Envelope.of(messages.ProfileRequest(options=options), files, other)
        profile: Profile = self._call("Profile", request, progress).head.profile
        profile.machine.server = self.address
        return profile

    def tune(
        self,
        files: Files,
        options: messages.TuneOptions,
        progress: Progress | None = None,
        finishing: threading.Event | None = None,
    ) -> tuple[Files, Report]:
        """Once `finishing` is set, the search ends with the best model so far."""
        request = Envelope.of(messages.TuneRequest(options=options), files)
        exports = ExportChecks(options.measure.check, files)
        exports.withhold(is_required=True)  # It must be over before anything is timed.
        head, [result] = self._call("Tune", request, progress, finishing)
        exports.amend(head.report.verification)
        head.report.profile.machine.server = self.address
        return result, head.report

    def list_passes(self, only: str = "") -> messages.ListPassesResponse:
        request = Envelope.of(messages.ListPassesRequest(name=only))
        listing: messages.ListPassesResponse = self._call("ListPasses", request).head
        return listing

    @functools.cached_property
    def plugin_digests(self) -> dict[str, str]:
        """For each pass that comes from a plug-in, a digest of its code."""
        return {p.name: p.plugin_digest for p in self.list_passes().passes if p.plugin}

    @abstractmethod
    def _call(
        self,
        rpc: str,
        request: Envelope,
        progress: Progress | None = None,
        finishing: threading.Event | None = None,
    ) -> Envelope: ...


def ignore_progress(stage: str) -> None:
    pass
