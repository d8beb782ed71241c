"""How Python calls a signature: its keywords, and the structures that go in and come out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tensorflow.core.function.polymorphism.function_type import sanitize_arg_name
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo
from tensorflow.core.protobuf.saved_object_graph_pb2 import FunctionSpec
from tensorflow.core.protobuf.struct_pb2 import StructuredValue, TypeSpecProto

from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.formats.bundle import python_arguments, python_results
from graphwright_rewriters.graph import Graph, Tensor
from graphwright_rewriters.graph.tensors import shape_to_proto

_NONE = StructuredValue(none_value={})


@dataclass(frozen=True)
class CallingConvention:
    inputs: dict[str, Tensor]
    """By keyword, in the order of the function's arguments."""
    results: list[Tensor]
    input_structure: StructuredValue
    output_structure: StructuredValue

    @classmethod
    def of(cls, signature: SignatureDef, graph: Graph) -> CallingConvention:
        def find(name: str) -> Tensor:
            tensor = graph.main.find_tensor(name)
            assert tensor, name
            return tensor

        inputs = {key: find(name) for key, name in python_arguments(signature).items()}
        shapes = Shapes.of(graph)
        given = {
            key: _tensor_spec(key, tensor.dtype or 0, shape_to_proto(shapes[tensor]))
            for key, tensor in inputs.items()
        }
        returned = {key: _spec_of(key, info) for key, info in signature.outputs.items()}
        results = list(map(find, python_results(signature)))
        return cls(inputs, results, _tuple(_tuple(), _dict(given)), _dict(returned))

    @property
    def has_distinct_keywords(self) -> bool:
        """Whether the keys are still apart once Python has made names of them."""
        return len({sanitize_arg_name(key) for key in self.inputs if key}) == len(self.inputs)

    def as_python_sees_it(self) -> tuple[bytes, ...]:
        parts = self.input_structure, self.output_structure
        return tuple(part.SerializeToString(deterministic=True) for part in parts)

    def function_spec(self) -> FunctionSpec:
        # The loader drops a method's first argument, and takes any first "self" for one.
        names = ["self", *map(sanitize_arg_name, self.inputs)]
        parts = {
            "args": _list(StructuredValue(string_value=name) for name in names),
            **dict.fromkeys(("varargs", "varkw", "defaults", "kwonlydefaults"), _NONE),
            "kwonlyargs": _list(()),
            "annotations": _dict({}),
        }
        spec = FunctionSpec(is_method=True, input_signature=_NONE)
        spec.fullargspec.named_tuple_value.name = "FullArgSpec"
        for key, value in parts.items():
            spec.fullargspec.named_tuple_value.values.add(key=key, value=value)
        return spec


def no_arguments() -> StructuredValue:
    return _tuple(_tuple(), _dict({}))


def scalar_spec(dtype: int) -> StructuredValue:
    return _tensor_spec("", dtype, shape_to_proto(()))


def _dict(fields: Mapping[str, StructuredValue]) -> StructuredValue:
    return StructuredValue(dict_value={"fields": fields})


def _spec_of(key: str, info: TensorInfo) -> StructuredValue:
    if info.HasField("composite_tensor"):
        return StructuredValue(type_spec_value=info.composite_tensor.type_spec)
    if info.name:
        return _tensor_spec(key, info.dtype, info.tensor_shape)
    state = _tuple(
        StructuredValue(tensor_shape_value=info.tensor_shape),
        StructuredValue(tensor_dtype_value=info.dtype),
    )
    spec = TypeSpecProto(type_spec_class=TypeSpecProto.SPARSE_TENSOR_SPEC, type_state=state)
    return StructuredValue(type_spec_value=spec)


def _tensor_spec(name: str, dtype: int, shape: object) -> StructuredValue:
    return StructuredValue(tensor_spec_value={"name": name, "dtype": dtype, "shape": shape})


def _tuple(*values: StructuredValue) -> StructuredValue:
    return StructuredValue(tuple_value={"values": values})


def _list(values: Iterable[StructuredValue]) -> StructuredValue:
    return StructuredValue(list_value={"values": list(values)})
