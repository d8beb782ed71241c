"""A model made ready for a timer: files that are safe to load, its loader, and its calls."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.formats import Files, IRKind, Model
from graphwright_rewriters.formats.bundle import python_arguments
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.hlo_module import INSTALL_JAX, HloModel
from graphwright_rewriters.formats.interface.keys import DEFAULT_SIGNATURE, match_names
from graphwright_rewriters.formats.sanitize import disarmed_meta_graph, disarmed_saved_model
from graphwright_rewriters.formats.saved_model import SavedModelFolder
from graphwright_rewriters.formats.tflite.model import LiteModel
from graphwright_rewriters.formats.wrap import as_bundle
from graphwright_rewriters.hlo import Module
from graphwright_rewriters.isolation import litert
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.tune.timing import loaders
from graphwright_rewriters.tune.timing.loaders import Call, Loader
from graphwright_rewriters.verify.workloads import Name, Workload


class Deployment(NamedTuple):
    loader: Loader
    files: Files
    calls: list[Call]


def deploy(model: Model, workloads: Sequence[Workload], *, in_session: bool) -> Deployment:
    """The workloads have the first model's names. Only a process that can be lost calls this."""
    return _BY_FAMILY[model.ir_kind](model, workloads, in_session)


def needs_session(model: Model, workloads: Sequence[Workload]) -> bool:
    """Whether it is a SavedModel that only a session can run, as TensorFlow Serving does.

    No signature gives tensors that were asked for by name. And beside Keras 3, Python's loader
    fails on the optimizer of a model from Keras 2.
    """
    if not isinstance(model, SavedModelFolder):
        return False
    has_slots = any(node.slot_variables for node in model.meta.object_graph_def.nodes)
    return has_slots or not all(workload.signature for workload in workloads)


def _deploy_graph(model: GraphModel, workloads: Sequence[Workload], in_session: bool) -> Deployment:
    bundle = as_bundle(model)
    signatures = {key: bundle.meta.signature_def[key] for key, _, _ in model.signatures}
    if isinstance(model, SavedModelFolder) and not (in_session or needs_session(model, [])):
        calls = [call for w in workloads if (call := _by_signature(signatures, w))]
        if len(calls) == len(workloads):
            loader = loaders.SavedModelLoader(list(model.meta.meta_info_def.tags))
            return Deployment(loader, disarmed_saved_model(model), calls)
        if all(workload.signature for workload in workloads):
            raise _unlike(model, f"has no signature {workloads[0].signature!r} with those inputs")
    files = disarmed_meta_graph(model)
    calls = [_in_session(model, signatures, workload) for workload in workloads]
    return Deployment(loaders.SessionLoader(), files, calls)


def _by_signature(signatures: Mapping[str, SignatureDef], workload: Workload) -> Call | None:
    keys = [workload.signature] if workload.signature else [DEFAULT_SIGNATURE, *signatures]
    for key in (key for key in keys if key in signatures):
        arguments = python_arguments(signatures[key])
        results = {name: info.name for name, info in signatures[key].outputs.items()}
        fed = _matched(arguments, workload.inputs)
        gives_all = len(_matched(results, workload.outputs)) == len(workload.outputs)
        if len(fed) == len(arguments) and (workload.signature or gives_all):
            return Call(key, {keyword: workload.inputs[name] for name, keyword in fed.items()})
    return None


def _in_session(model: GraphModel, signatures: Mapping[str, SignatureDef], load: Workload) -> Call:
    nodes, signature = {n.name for n in model.graph_def.node}, signatures.get(load.signature)

    def find(name: Name, infos: Any) -> str | None:
        declared = infos[name.key].name if infos and name.key in infos else ""
        names = (n for n in (declared, name.tensor, name.key) if n.partition(":")[0] in nodes)
        return next(names, None)

    fetched = {name: find(name, signature and signature.outputs) for name in load.outputs}
    if lost := [name for name, found in fetched.items() if not found]:
        raise _unlike(model, f"has no output {_titles(lost)}")
    fed = {find(name, signature and signature.inputs): v for name, v in load.inputs.items()}
    return Call("", {n: v for n, v in fed.items() if n}, list(filter(None, fetched.values())))


def _deploy_lite(model: LiteModel, workloads: Sequence[Workload], in_session: bool) -> Deployment:
    if obstacle := model.outline.obstacle:
        raise InvalidInputError(
            ErrorReason.FORBIDDEN_OP,
            f"{model.name} is never run, since {obstacle}. Convert it to built-in ops alone.",
        )
    require_litert()
    calls = []
    for workload in workloads:
        if (key := model.signature_for(workload.signature)) is None:
            raise _unlike(model, f"has no signature {workload.signature!r}")
        ports = {name: port.tensor for name, port in model.outline.entrances[key].inputs.items()}
        fed = _matched(ports, workload.inputs)
        if unfed := [name for name in ports if name not in fed.values()]:
            raise _unlike(model, f"alone has the input {quoted(unfed)}")
        calls.append(Call(key, {port: workload.inputs[name] for name, port in fed.items()}))
    return Deployment(loaders.LiteLoader(model.outline), model.save(Form.FORM_TFLITE), calls)


def _deploy_module(model: HloModel, workloads: Sequence[Workload], in_session: bool) -> Deployment:
    require_jax()
    from graphwright_rewriters.isolation import xla

    model.check()
    if culprit := xla.forbidden_instruction(Module(model.module)):
        raise InvalidInputError(
            ErrorReason.FORBIDDEN_OP,
            f"{culprit.proto.custom_call_target or culprit.opcode!r} is never run, and "
            f"{culprit.label!r} is one. Only a module that is wholly on the allowlist is timed.",
        )
    calls = [Call("", {name.tensor: v for name, v in w.inputs.items()}) for w in workloads]
    files = {loaders.MODULE_FILE: model.module.SerializeToString()}
    return Deployment(loaders.XlaLoader(), files, calls)


def require_litert() -> None:
    if not litert.is_installed():
        message = f"Timing a TFLite file needs the litert extra. {litert.INSTALL_LITERT}"
        raise InvalidInputError(ErrorReason.CANNOT_RUN, message)


def require_jax() -> None:
    if importlib.util.find_spec("jax") is None:
        message = f"Timing HLO needs the jax extra. {INSTALL_JAX}"
        raise InvalidInputError(ErrorReason.CANNOT_RUN, message)


def _matched(offered: Mapping[str, str], wanted: Iterable[Name]) -> dict[Name, str]:
    return match_names(offered, {name: name for name in wanted})


def _titles(names: Iterable[Name]) -> str:
    return quoted([name.key or name.tensor for name in names])


def _unlike(model: Model, problem: str) -> InvalidInputError:
    return InvalidInputError(
        ErrorReason.CANNOT_RUN,
        f"{model.name} {problem}, so it cannot be timed on the first model's calls. Choose what "
        "both have with --signature or --outputs, or profile each alone.",
    )


_BY_FAMILY: dict[IRKind, Callable[[Any, Sequence[Workload], bool], Deployment]] = {
    IRKind.GRAPH: _deploy_graph,
    IRKind.LITE: _deploy_lite,
    IRKind.HLO: _deploy_module,
}
