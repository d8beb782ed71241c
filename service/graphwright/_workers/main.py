"""What a worker does with a request. Only a fork server imports this, and so TensorFlow."""

from __future__ import annotations

import gc

from graphwright._transport.envelope import Envelope
from graphwright_protos.v1 import rewriter_pb2 as messages
from graphwright_rewriters import engine, tune
from graphwright_rewriters.graph.ops import find_custom_ops_with
from graphwright_rewriters.isolation.libraries import load_op_libraries
from graphwright_rewriters.isolation.supervisor import child
from graphwright_rewriters.options import Options
from graphwright_rewriters.pipeline import list_passes
from graphwright_rewriters.pipeline.plugins import load_plugins
from graphwright_rewriters.support import memory
from graphwright_rewriters.support.plugins import Plugin

# The next request's weights then need no fresh pages, which are a quarter of folding them.
_REUSED_BYTES = 128 << 20

list_passes()  # This imports every pass, once for all workers.


def set_up(op_libraries: list[str], plugins: list[Plugin]) -> None:
    gc.disable()  # A request's garbage is collected once its answer has been sent.
    memory.reuse_freed(_REUSED_BYTES)
    find_custom_ops_with(child.ask)
    load_op_libraries(op_libraries)
    load_plugins(plugins)


def answer(request: Envelope, tells_stages: bool) -> Envelope:
    head, models = request

    def enter(stage: str) -> None:
        child.mark(stage)
        if tells_stages:  # A note wakes the caller, which is a tenth of a small request.
            child.tell(stage)

    if isinstance(head, messages.ListPassesRequest):
        return Envelope.of(list_passes(head.name))
    has_choice = isinstance(head, messages.InspectRequest | messages.DiffRequest)
    options = Options.from_message(head.choice if has_choice else head.options)
    match head:
        case messages.RewriteRequest():
            # The engine gets the only reference, so that it can free files of gigabytes.
            files, report = engine.rewrite(models.pop(), options, enter)
            return Envelope.of(messages.RewriteResponse(report=report), files).spooled()
        case messages.InspectRequest():
            inspection = engine.inspect(models[0], options)
            return Envelope.of(messages.InspectResponse(inspection=inspection))
        case messages.DiffRequest():
            diff = engine.diff(models[0], models[1], options)
            return Envelope.of(messages.DiffResponse(diff=diff))
        case messages.VerifyRequest():
            verification = engine.verify(models[0], models[1], options)
            return Envelope.of(messages.VerifyResponse(verification=verification))
        case messages.ProfileRequest():
            profile = tune.profile(models[0], models[1], options, enter)
            return Envelope.of(messages.ProfileResponse(profile=profile))
    files, report = tune.tune(models[0], options, enter, lambda: bool(child.ask(None)))
    return Envelope.of(messages.TuneResponse(report=report), files).spooled()
