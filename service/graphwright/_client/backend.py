"""Where the work is done: on this machine, or on a server. Both are sent the same requests."""

from __future__ import annotations

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence

from graphwright._client.keras_verdicts import ExportChecks
from graphwright._transport.envelope import Envelope
from graphwright._transport.wire import Files
from graphwright._workers.worker import SILENT, Caller, Progress, ignore_progress
from graphwright_protos.v1 import rewriter_pb2 as messages
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Profile, Report, Verification
from graphwright_rewriters.options import Options
from graphwright_rewriters.support.plugins import Plugin


class Backend(ABC):
    address = ""
    """That of its server, if it has one."""
    plugins: Sequence[Plugin] = ()
    """The files that its caller named, which may hold a Keras model's own layers."""

    def rewrite(
        self, files: Files, options: Options, progress: Progress | None = None
    ) -> tuple[Files, Report]:
        request = messages.RewriteRequest(options=options.to_message(messages.RewriteOptions))
        # The input that shows a difference comes from a server through a stream alone.
        progress = progress or (ignore_progress if options.check.keep_difference else None)
        exports = ExportChecks(options.check, *([] if options.verify == "off" else [files]))
        head, [result] = self._call(Envelope.of(request, files), Caller(progress))
        exports.withhold(is_required=options.check.has_budget or options.verify == "require")
        exports.amend(head.report.verification)
        return result, head.report

    def inspect(self, files: Files, options: Options) -> Inspection:
        request = messages.InspectRequest(choice=options.to_message(messages.Choice))
        inspection: Inspection = self._call(Envelope.of(request, files)).head.inspection
        return inspection

    def diff(self, before: Files, after: Files, options: Options) -> Diff:
        request = messages.DiffRequest(choice=options.to_message(messages.Choice))
        diff: Diff = self._call(Envelope.of(request, before, after)).head.diff
        return diff

    def verify(self, before: Files, after: Files, options: Options) -> Verification:
        request = messages.VerifyRequest(options=options.to_message(messages.VerifyOptions))
        exports = ExportChecks(options.check, before, after)
        head, _ = self._call(Envelope.of(request, before, after))
        verification: Verification = head.verification
        exports.amend(verification)
        return verification

    def profile(
        self, files: Files, other: Files, options: Options, progress: Progress | None = None
    ) -> Profile:
        request = messages.ProfileRequest(options=options.to_message(messages.ProfileOptions))
        head, _ = self._call(Envelope.of(request, files, other), Caller(progress))
        profile: Profile = head.profile
        profile.machine.server = self.address
        return profile

    def tune(
        self,
        files: Files,
        options: Options,
        progress: Progress | None = None,
        finishing: threading.Event | None = None,
    ) -> tuple[Files, Report]:
        """Once `finishing` is set, the search ends with the best model so far."""
        request = messages.TuneRequest(options=options.to_message(messages.TuneOptions))
        exports = ExportChecks(options.check, files)
        exports.withhold(is_required=True)  # It must be over before anything is timed.
        head, [result] = self._call(Envelope.of(request, files), Caller(progress, finishing))
        exports.amend(head.report.verification)
        head.report.profile.machine.server = self.address
        return result, head.report

    def list_passes(self, only: str = "") -> messages.ListPassesResponse:
        request = Envelope.of(messages.ListPassesRequest(name=only))
        listing: messages.ListPassesResponse = self._call(request).head
        return listing

    @functools.cached_property
    def plugin_digests(self) -> dict[str, str]:
        """For each pass that comes from a plug-in, a digest of its code."""
        return {p.name: p.plugin_digest for p in self.list_passes().passes if p.plugin}

    @abstractmethod
    def _call(self, request: Envelope, caller: Caller = SILENT) -> Envelope: ...
