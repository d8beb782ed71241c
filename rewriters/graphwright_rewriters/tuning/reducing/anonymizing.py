"""Replacing a small graph's names, weights and input, for a public bug report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.random import Generator
from tensorflow.core.framework.graph_pb2 import GraphDef

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import ErrorReason
from graphwright_rewriters.graph import values
from graphwright_rewriters.graph.storing import store_graph
from graphwright_rewriters.graph.values import Array
from graphwright_rewriters.models.kinds.graph_def import GraphModel
from graphwright_rewriters.support.wording import quoted
from graphwright_rewriters.tuning.reducing.oracle import Oracle, Witness
from graphwright_rewriters.verify.inputs.supplied import read_npz
from graphwright_rewriters.verify.inputs.trials import Trial
from graphwright_rewriters.verify.policy import is_float

# A constant of up to this size may be a shape or an epsilon, on which the problem rests.
_SMALL = 16
# A greater integer is less likely to be a size than an id.
_LARGEST_SIZE = 4096
_MAX_REPEATED = 1 << 24
# A range to draw from has to have a finite width.
_LARGEST_EXPONENT = 1000
_DRAWS = 3
_FREE_TEXT = (
    *("shared_name", "container", "frame_name", "message", "debug_name", "var_name"),
    *("tensor_array_name", "stack_name", "description", "display_name", "error_msg"),
)


def anonymized(witness: Witness, oracle: Oracle, warnings: list[str]) -> Witness:
    """Each step is kept only if the problem still shows."""
    model = witness.model.copy()
    names = _Renamer(model.graph_def).names
    sample = {_renamed(key, names): value for key, value in _arrays(witness.sample).items()}
    best = oracle.witness(model, _as_npz(sample))
    if best is None:
        raise _refusal("its names are replaced. See whether the pipeline names a node")
    rng, kept = np.random.default_rng(0), list[str]()
    best = _with_made_up_constants(best, _constants(best.model), oracle, rng, kept)
    if kept:
        warnings.append(f"The problem needs the values of {quoted(kept)}, which are kept.")
    return _with_made_up_input(best, oracle, rng) if best.sample else best


def _with_made_up_constants(
    witness: Witness,
    constants: list[tuple[str, Array]],
    oracle: Oracle,
    rng: Generator,
    kept: list[str],
) -> Witness:
    """All at once, or else half by half. The labels of those that must stay are added to `kept`."""
    if not constants:
        return witness
    for _ in range(_DRAWS if len(constants) == 1 else 1):
        drawn = {label: _drawn(value, rng) for label, value in constants}
        if found := oracle.witness(_with_values(witness.model, drawn), witness.sample):
            return found
    if middle := len(constants) // 2:
        for half in (constants[:middle], constants[middle:]):
            witness = _with_made_up_constants(witness, half, oracle, rng, kept)
        return witness
    [(label, value)] = constants
    if value.size > _SMALL:
        raise _refusal(f"the {value.size:,} values of its constant {label!r} are replaced")
    kept.append(label)
    return witness


def _with_made_up_input(witness: Witness, oracle: Oracle, rng: Generator) -> Witness:
    """Even a made-up input has been through the user's weights by now."""
    arrays = _arrays(witness.sample)
    drawn = ({name: _drawn(value, rng) for name, value in arrays.items()} for _ in range(_DRAWS))
    for sample in (b"", *map(_as_npz, drawn)):
        if found := oracle.witness(witness.model, sample):
            return found
    raise _refusal("its input is replaced")


def _constants(model: GraphModel) -> list[tuple[str, Array]]:
    """Those that may tell something."""
    with model.open() as graph:
        found = {n.label: values.spelled_out(n, _MAX_REPEATED) for n in graph.with_op("Const")}
    if unread := [label for label, value in found.items() if value is None]:
        message = f"The constant {quoted(unread)} is huge or damaged, and cannot be anonymized."
        raise InvalidInputError(ErrorReason.INVALID_OPTION, message)
    return [(label, v) for label, v in found.items() if v is not None and _may_tell(v)]


def _may_tell(value: Array) -> bool:
    """A few small integers are a shape or an axis, and all zeros or all ones are anybody's."""
    if not value.size or value.dtype.kind == "O":
        return bool(value.size)
    numbers = _numbers(value)
    if any((numbers == plain).all() for plain in (0, 1, -1)):
        return False
    is_large = np.abs(numbers.astype(np.complex128)).max() > _LARGEST_SIZE
    return value.size > _SMALL or is_float(value.dtype) or bool(is_large)


def _numbers(value: Array) -> Array:
    return value.view(value.dtype[0]) if value.dtype.names else value


def _drawn(value: Array, rng: Generator) -> Array:
    """Random values that keep only the range, to within a power of two."""
    if value.dtype.kind == "O":
        words = [b"word%d" % number for number in range(value.size)]
        return np.array(words, object).reshape(value.shape)
    numbers = _numbers(value).real
    finite = numbers[np.isfinite(numbers)]
    if not finite.size:
        return value
    if not is_float(value.dtype):
        # The range shrinks, so that an index stays within what it indexes.
        first, last = -_power_up_to(-int(finite.min())), _power_up_to(int(finite.max()))
        drawn = rng.integers(first, last, value.shape, np.int64 if first else np.uint64, True)
        return np.asarray(drawn).astype(numbers.dtype).view(value.dtype)
    low, high = float(finite.min()), float(finite.max())
    size = 2.0 ** min(np.frexp(max(-low, high))[1], _LARGEST_EXPONENT)
    least, most = -size if low < 0 else size / 8, size if high >= 0 else -size / 8
    return np.asarray(rng.uniform(least, most, value.shape)).astype(value.dtype)


def _power_up_to(number: int) -> int:
    """The largest power of two that is no greater, or 0 if there is none."""
    return 1 << (number.bit_length() - 1) if number > 0 else 0


def _with_values(model: GraphModel, drawn: Mapping[str, Array]) -> GraphModel:
    model = model.copy()
    with model.open() as graph:
        for node in [node for node in graph.with_op("Const") if node.label in drawn]:
            del node.edit_attrs()["value"]
            values.write_constant(node, drawn[node.label], node.attr("dtype"))
        store_graph(graph)
    return model


class _Renamer:
    """Names every node after its op, and numbers the functions, in place."""

    def __init__(self, graph_def: GraphDef) -> None:
        bodies = graph_def.library.function
        self._functions = {f.signature.name: f"function_{n}" for n, f in enumerate(bodies)}
        self._texts: defaultdict[bytes, bytes] = defaultdict(lambda: b"text%d" % len(self._texts))
        graph_def.ClearField("debug_info")
        for field in ("gradient", "registered_gradients"):
            graph_def.library.ClearField(field)
        self.names = self._rename_nodes(graph_def.node, {})
        for body in bodies:
            self._rename_function(body)

    def _rename_function(self, body: Any) -> None:
        signature = body.signature
        signature.name = self._functions[signature.name]
        arguments = {arg.name: f"argument_{n}" for n, arg in enumerate(signature.input_arg)}
        names = self._rename_nodes(body.node_def, arguments)
        results = [_renamed(body.ret[arg.name], names) for arg in signature.output_arg]
        effects = [names[name] for name in sorted(body.control_ret.values())]
        for arg in signature.input_arg:
            arg.name = arguments[arg.name]
        for number, arg in enumerate(signature.output_arg):
            arg.name = f"result_{number}"
        for field in ("ret", "control_ret"):
            body.ClearField(field)
        body.ret.update({f"result_{number}": name for number, name in enumerate(results)})
        body.control_ret.update({name: name for name in effects})
        signature.control_output[:] = effects
        for owner in (body, *body.arg_attr.values()):
            self._clean(owner.attr)

    def _rename_nodes(self, nodes: Any, given: Mapping[str, str]) -> dict[str, str]:
        names = dict(given)
        for number, node in enumerate(nodes):
            node.op = self._functions.get(node.op, node.op)
            old, node.name = node.name, f"{node.op.strip('_').lower()}_{number}"
            names[old] = node.name
        for node in nodes:
            node.input[:] = [_renamed(reference, names) for reference in node.input]
            for field in ("device", "experimental_debug_info"):
                node.ClearField(field)
            self._clean(node.attr)
        return names

    def _clean(self, attrs: Any) -> None:
        for key in sorted(attrs):
            value = attrs[key]
            is_text = value.s or value.list.s
            if is_text and (key[:1] == "_" or key.endswith("_function_name")):
                del attrs[key]
                continue
            if key in _FREE_TEXT and value.s:
                value.s = self._texts[value.s]
            elif key == "template" and value.s:
                slot = attrs["placeholder"].s if "placeholder" in attrs else b"%s"
                value.s = b" ".join([slot] * value.s.count(slot))
            for function in [value.func] if value.HasField("func") else value.list.func:
                function.name = self._functions.get(function.name, function.name)


def _renamed(reference: str, names: Mapping[str, str]) -> str:
    name = reference.lstrip("^").partition(":")[0]
    return reference.replace(name, names.get(name, name), 1)


def _arrays(sample: bytes) -> dict[str, Array]:
    arrays = read_npz(sample, "The input") if sample else {}
    return {key: v.astype(object) if v.dtype.kind == "S" else v for key, v in arrays.items()}


def _as_npz(arrays: dict[str, Array]) -> bytes:
    return Trial("", arrays).to_npz() if arrays else b""


def _refusal(condition: str) -> InvalidInputError:
    return InvalidInputError(
        ErrorReason.INVALID_OPTION,
        f"The problem no longer shows once {condition}. Reduce it without --anonymize, and share "
        "that file only if you may.",
    )
