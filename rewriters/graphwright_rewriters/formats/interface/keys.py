"""Inputs and outputs that a request names by the keys of a model's signatures."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeVar

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo

from graphwright_protos._messages import serving_requests
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import Inspection
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.formats.bundle import Bundle, names_in, tensor_names
from graphwright_rewriters.graph import Graph, Tensor
from graphwright_rewriters.graph.edits import (
    add_node,
    copy_node,
    remove_node,
    replace_all_uses,
)
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.graph.interface import find_input, find_output, needed_nodes
from graphwright_rewriters.graph.ir import LEGAL_NAME
from graphwright_rewriters.graph.tensors import shape_to_proto
from graphwright_rewriters.support.phrases import did_you_mean

DEFAULT_SIGNATURE = serving_requests.DEFAULT_SIGNATURE

Role = Literal["inputs", "outputs"]

_Bundle = TypeVar("_Bundle", bound=Bundle)
_Label = TypeVar("_Label")

_MADE_UP_KEY = re.compile(r"(keras_tensor|input_layer)(_\d+)?")
_ROLES: tuple[Role, Role] = ("inputs", "outputs")
_UNKNOWN = {"inputs": ErrorReason.UNKNOWN_INPUT, "outputs": ErrorReason.UNKNOWN_OUTPUT}


def keys_among(model: Bundle, names: Sequence[str], role: Role) -> list[str]:
    """The names that are keys. One that a node has too means that node."""
    known = _tensors_by_key(model, role)
    nodes = {node.name for node in model.graph_def.node} if names and known else set()
    keys = [n for n in names if nodes and n.removeprefix("^").partition(":")[0] not in nodes]
    for name in keys:
        if name not in known:
            raise InvalidInputError(
                _UNKNOWN[role],
                f"{model.name}: The {role[:-1]} {name!r} is not in the graph, and is no key of a "
                f"signature.{did_you_mean(name, [*known, *sorted(nodes)])} `graphwright inspect` "
                "lists a model's inputs and outputs.",
            )
    return keys


def has_keys(model: Bundle, inputs: Sequence[str], outputs: Sequence[str]) -> bool:
    in_keys = keys_among(model, inputs, "inputs")
    return bool(keys_among(model, outputs, "outputs") or in_keys)


def shadowed_keys(model: Bundle, names: Sequence[str], role: Role) -> list[str]:
    """A warning for each name of a node that is also the key of another tensor."""
    known, keys = _tensors_by_key(model, role), keys_among(model, names, role)
    return [
        f"{name!r} is taken for the node of that name. The signature's key {name!r} is the "
        f"tensor {known[name][0]!r}; give that name to mean it."
        for name in names
        if name not in keys and known.get(name) and f"{name}:0" not in known[name]
    ]


def as_tensor_names(model: Bundle, names: Sequence[str], role: Role) -> list[str]:
    known, keys = _tensors_by_key(model, role), keys_among(model, names, role)
    return [tensor for name in names for tensor in (known[name] if name in keys else [name])]


def narrowed(
    model: _Bundle, inputs: Sequence[str], outputs: Sequence[str], *, as_one_graph: bool
) -> _Bundle:
    """The model with signatures that take these inputs and give these outputs, keys or not."""
    in_keys, out_keys = keys_among(model, inputs, "inputs"), keys_among(model, outputs, "outputs")
    meta = copy.deepcopy(model.meta)
    chosen = _signatures_with(model, in_keys, out_keys, only_one=as_one_graph)
    signatures = [meta.signature_def[key] for key in chosen]
    for signature in signatures if outputs else ():
        for key in [key for key in signature.outputs if key not in out_keys]:
            del signature.outputs[key]
    fed = [name for name in inputs if name not in in_keys]
    fetched = [name for name in outputs if name not in out_keys]
    if fed or fetched:
        # A tensor belongs to one signature's nodes, so the first stands for them all.
        chosen = (
            chosen[:1] if not out_keys or set(out_keys) <= set(signatures[0].outputs) else chosen
        )
        with load_graph(model.graph_def, model.weights) as graph:
            for tensor in (find_output(graph, name) for name in fetched):
                signatures[0].outputs[key_for(tensor)].CopyFrom(describe(tensor))
            _feed(graph, signatures[0], [find_input(graph, name) for name in fed])
    keys = (*in_keys, *out_keys)
    return replace(model, meta=meta, chosen_signatures=tuple(chosen), requested_keys=keys)


def cut_at(model: _Bundle, inputs: Sequence[str]) -> _Bundle:
    """The model, with those of these tensors that a signature computes among that one's inputs."""
    if not (inputs and model.signatures):
        return model
    meta = copy.deepcopy(model.meta)
    with load_graph(model.graph_def, model.weights) as graph:
        cuts = list(dict.fromkeys(find_input(graph, name) for name in inputs))
        for signature in (meta.signature_def[key] for key, _, _ in model.signatures):
            _feed(graph, signature, cuts)
    return model if meta == model.meta else replace(model, meta=meta)


def cut_like(model: _Bundle, other: Bundle, inputs: Sequence[str]) -> _Bundle:
    """The model, cut at those of these tensors that the other's signatures take."""
    taken = {name.removesuffix(":0") for _, fed, _ in other.signatures for name in fed}
    return cut_at(model, [name for name in inputs if name.removesuffix(":0") in taken])


def label(model: Bundle, inspection: Inspection) -> None:
    """Give each of the inspection's inputs and outputs its key."""
    for role, listed in zip(_ROLES, (inspection.inputs, inspection.likely_outputs), strict=True):
        found = _tensors_by_key(model, role).items()
        keys = {name.removesuffix(":0"): key for key, names in found for name in names}
        for tensor in listed:
            tensor.key = keys.get(tensor.name, "")


def describe(tensor: Tensor) -> TensorInfo:
    return TensorInfo(
        name=f"{tensor.node.name}:{tensor.port}",
        dtype=tensor.base_dtype,
        tensor_shape=shape_to_proto(Shapes.of(tensor.node.scope.graph)[tensor]),
    )


def signature_of(model: Bundle, graph: Graph) -> SignatureDef:
    """One for the graph's outputs. An input keeps the key that the model's signatures gave it."""
    signature = SignatureDef(method_name=serving_requests.PREDICT)
    known = {name: key for key, names in model.input_aliases.items() for name in names}
    for tensor in graph.inputs:
        # A server would demand it in each request, though the model's callers never gave it.
        is_spare = tensor.node.op == "PlaceholderWithDefault" and tensor not in graph.named_inputs
        if tensor.dtype and not (is_spare and known and tensor.name not in known):
            _add_input(signature, known.get(tensor.name, key_for(tensor)), describe(tensor))
    for tensor in (tensor for tensor in graph.outputs if tensor.dtype):
        signature.outputs[key_for(tensor)].CopyFrom(describe(tensor))
    return signature


def key_for(tensor: Tensor) -> str:
    return tensor.name.replace(":", "_")


def match_names(
    offered: Mapping[str, str], wanted: Mapping[_Label, tuple[str, str]]
) -> dict[_Label, str]:
    """Of a second model's keys, each with its tensor, that for each key and tensor of the first.

    Where either has no keys, or Keras made them up, a lone one is taken for a lone one.
    """
    by_tensor = {tensor.removesuffix(":0"): key for key, tensor in offered.items()}
    has_keys = any(key != name and not _MADE_UP_KEY.fullmatch(key) for key, name in offered.items())
    found = {}
    for label, (key, tensor) in wanted.items():
        names = [key, tensor, tensor.replace(":", "_"), by_tensor.get(tensor, "")]
        if len(offered) == len(wanted) == 1 and not (key and has_keys):
            names += offered
        if name := next((name for name in names if name and name in offered), None):
            found[label] = name
    return found


def name_nodes_by_keys(model: Bundle, graph: Graph) -> None:
    """A frozen graph has no signatures, so each key that the request gave becomes a node."""
    scope = graph.main
    for key in model.requested_keys:
        for role, listed in zip(_ROLES, (graph.inputs, graph.outputs), strict=True):
            names = _tensors_by_key(model, role).get(key, [])
            old = scope.find_tensor(names[0]) if len(names) == 1 else None
            if old not in listed or scope.fresh_name(key) != key or not LEGAL_NAME.fullmatch(key):
                continue
            assert old
            if role == "outputs":
                dtype = AttrValue(type=old.base_dtype)
                listed[listed.index(old)] = Tensor(
                    add_node(scope, "Identity", key, [old], {"T": dtype})
                )
            elif not old.node.control_users and not old.node.inputs and old not in graph.outputs:
                new = listed[listed.index(old)] = Tensor(copy_node(old.node, key))
                replace_all_uses(old, new)
                remove_node(old.node)


def _tensors_by_key(model: Bundle, role: Role) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name, _, _ in model.signatures:
        for key, info in sorted(getattr(model.meta.signature_def[name], role).items()):
            found[key] = list(dict.fromkeys([*found.get(key, ()), *names_in(info)]))
    return found


def _signatures_with(
    model: Bundle, in_keys: Sequence[str], out_keys: Sequence[str], *, only_one: bool
) -> list[str]:
    """Those that have any of the keys, the default first."""
    names = sorted((s.key for s in model.signatures), key=lambda key: key != DEFAULT_SIGNATURE)
    role, keys = ("outputs", set(out_keys)) if out_keys else ("inputs", set(in_keys))
    held = {name: keys & set(getattr(model.meta.signature_def[name], role)) for name in names}
    whole = [name for name in names if held[name] == keys]
    return whole[:1] if only_one and whole else [name for name in names if held[name]]


def _needed(graph: Graph, signature: SignatureDef, cuts: Sequence[Tensor]) -> set[Tensor]:
    """The tensors that are read or fetched when the cuts are fed besides its own inputs."""
    fed = {*cuts, *(find_input(graph, name) for name in tensor_names(signature.inputs))}
    fetched = {find_output(graph, name) for name in tensor_names(signature.outputs)}
    running = needed_nodes((tensor.node for tensor in fetched - fed), fed)
    awaited = (Tensor(control) for node in running for control in node.controls)
    return {*fetched, *awaited, *(tensor for node in running for tensor in node.inputs)}


def _feed(graph: Graph, signature: SignatureDef, cuts: Sequence[Tensor]) -> None:
    """Make those of the tensors that it reads inputs, in place of any that only led to them."""
    own = {k: [find_input(graph, n) for n in names_in(i)] for k, i in signature.inputs.items()}
    needed = _needed(graph, signature, cuts)
    replaced = needed_nodes((tensor.node for tensor in cuts if tensor in needed), ())
    for key, tensors in own.items():
        if all(t.node in replaced and t not in needed and t not in cuts for t in tensors):
            del signature.inputs[key]
            signature.defaults.pop(key, None)
    known = {tensor for tensors in own.values() for tensor in tensors}
    for tensor in (t for t in cuts if t in needed and t not in known):
        _add_input(signature, key_for(tensor), describe(tensor))
        signature.method_name = serving_requests.PREDICT  # The other methods feed examples.


def _add_input(signature: SignatureDef, key: str, info: TensorInfo) -> None:
    while key in signature.inputs:
        key += "_"
    signature.inputs[key].CopyFrom(info)
