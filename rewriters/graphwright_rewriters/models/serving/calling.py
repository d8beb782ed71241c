"""How Python calls a signature: its keywords, and the structures that go in and come out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.function.polymorphism.function_type import sanitize_arg_name
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo
from tensorflow.core.protobuf.saved_object_graph_pb2 import FunctionSpec
from tensorflow.core.protobuf.struct_pb2 import StructuredValue, TypeSpecProto

from graphwright_rewriters.analysis.shapes import Shapes
from graphwright_rewriters.graph import Scope, Tensor
from graphwright_rewriters.graph.tensors import shape_to_proto
from graphwright_rewriters.models.bundle import python_arguments, python_results

NONE = StructuredValue(none_value={})


@dataclass(frozen=True)
class Convention:
    inputs: dict[str, Tensor]
    """By keyword, in the order of the function's arguments. Those with defaults come last."""
    defaults: dict[str, TensorProto]
    outputs: Mapping[str, TensorInfo]
    results: list[Tensor]

    @classmethod
    def of(cls, signature: SignatureDef, scope: Scope) -> Convention:
        def find(name: str) -> Tensor:
            tensor = scope.find_tensor(name)
            assert tensor, name
            return tensor

        named = python_arguments(signature)
        defaults = {key: signature.defaults[key] for key in named if key in signature.defaults}
        inputs = {key: find(name) for key, name in named.items()}
        return cls(inputs, defaults, signature.outputs, list(map(find, python_results(signature))))

    @property
    def has_distinct_keywords(self) -> bool:
        """Whether the keys are still apart once Python has made names of them."""
        return len({sanitize_arg_name(key) for key in self.inputs if key}) == len(self.inputs)

    def input_structure(self, shapes: Shapes) -> StructuredValue:
        specs = {
            key: _tensor_spec(key, tensor.dtype or 0, shape_to_proto(shapes[tensor]))
            for key, tensor in self.inputs.items()
        }
        return _tuple(_tuple(), mapping(specs))

    def output_structure(self) -> StructuredValue:
        return mapping({key: _spec_of(key, info) for key, info in self.outputs.items()})

    def function_spec(self) -> FunctionSpec:
        names = {key: StructuredValue(string_value=sanitize_arg_name(key)) for key in self.inputs}
        defaults = {
            names[key].string_value: StructuredValue(tensor_value=value)
            for key, value in self.defaults.items()
        }
        parts = {
            "args": _list(name for key, name in names.items() if key not in self.defaults),
            "varargs": NONE,
            "varkw": NONE,
            "defaults": NONE,
            "kwonlyargs": _list(names[key] for key in self.defaults),
            "kwonlydefaults": mapping(defaults) if defaults else NONE,
            "annotations": mapping({}),
        }
        spec = FunctionSpec(input_signature=NONE)
        spec.fullargspec.named_tuple_value.name = "FullArgSpec"
        for key, value in parts.items():
            spec.fullargspec.named_tuple_value.values.add(key=key, value=value)
        return spec


def no_arguments() -> StructuredValue:
    return _tuple(_tuple(), mapping({}))


def scalar_spec(dtype: int) -> StructuredValue:
    return _tensor_spec("", dtype, shape_to_proto(()))


def mapping(fields: Mapping[str, StructuredValue]) -> StructuredValue:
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


def _list(values: Iterator[StructuredValue]) -> StructuredValue:
    return StructuredValue(list_value={"values": list(values)})
