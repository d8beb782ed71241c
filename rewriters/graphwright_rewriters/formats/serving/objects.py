"""The objects that `tf.saved_model.load` makes, as the MetaGraph and the checkpoint list them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObjectGraph
from tensorflow.core.protobuf.struct_pb2 import StructuredValue
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from graphwright_rewriters.formats.serving import calling_convention
from graphwright_rewriters.formats.serving.calling_convention import CallingConvention
from graphwright_rewriters.formats.serving.outline import Routine
from graphwright_rewriters.graph import Node
from graphwright_rewriters.graph.tensors import shape_to_proto, weight_shape

_VERSION = {"producer": 1, "min_consumer": 1}


class ObjectGraph:
    """A root with `signatures`, `variables` and `resources`. What a function binds comes first."""

    def __init__(self, proto: SavedObjectGraph) -> None:
        self._proto = proto
        self._numbers: dict[Node, int] = {}
        self.keys: dict[Node, str] = {}
        """Each variable's key in the checkpoint."""
        root = proto.nodes.add(user_object=_user_object("_generic_user_object"))
        self._signatures = self._add(root, "signatures", user_object=_user_object("signature_map"))
        self._variables, self._resources = (
            self._add(root, name, user_object=_user_object("trackable_list_wrapper"))
            for name in ("variables", "resources")
        )

    def add_variable(self, node: Node) -> None:
        place = len(self._variables.children)
        self.keys[node] = f"variables/{place}/.ATTRIBUTES/VARIABLE_VALUE"
        shape = shape_to_proto(weight_shape(node.proto))
        # A variable's name must be able to name a scope, and a node's need not.
        name = node.name.replace(">", "_")
        described = {"dtype": node.attr("dtype"), "shape": shape, "name": name}
        self._append(self._variables, node, variable=described)

    def add_asset(self, node: Node, index: int) -> None:
        self._append(self._resources, node, asset={"asset_file_def_index": index})

    def add_resource(self, maker: Routine, initializer: Routine) -> None:
        """The loader runs each initializer once it has restored the variables. In a graph, it needs
        one for every resource, with a result to fetch: here the same as the maker's.
        """
        [handle] = maker.results
        resource = self._append(self._resources, handle.node, resource={})
        result = calling_convention.scalar_spec(handle.dtype or 0)
        for name, routine in (("_create_resource", maker), ("_initialize", initializer)):
            self._add_function(resource, name, routine, calling_convention.no_arguments(), result)

    def add_signature(self, key: str, routine: Routine, convention: CallingConvention) -> None:
        structures = convention.input_structure, convention.output_structure
        function = self._add_function(self._signatures, key, routine, *structures)
        function.argument_keywords.extend(convention.inputs)
        function.allowed_positional_arguments = int(len(convention.inputs) == 1)
        function.function_spec.CopyFrom(convention.function_spec())

    def for_checkpoint(self) -> bytes:
        """The same objects, with the keys of their values."""
        listed = TrackableObjectGraph()
        for saved in self._proto.nodes:
            listed.nodes.add(children=saved.children)
        for node, key in self.keys.items():
            listed.nodes[self._numbers[node]].attributes.add(
                name="VARIABLE_VALUE", full_name=node.name, checkpoint_key=key
            )
        content: bytes = listed.SerializeToString(deterministic=True)
        return content

    def _add_function(
        self,
        owner: Any,
        name: str,
        routine: Routine,
        inputs: StructuredValue,
        outputs: StructuredValue,
    ) -> Any:
        bound: Sequence[int] = [self._numbers[node] for node in routine.captures]
        concrete = self._proto.concrete_functions[routine.name]
        concrete.bound_inputs[:] = bound
        concrete.canonicalized_input_signature.CopyFrom(inputs)
        concrete.output_signature.CopyFrom(outputs)
        function = {"concrete_function_name": routine.name}
        return self._add(owner, name, bare_concrete_function=function).bare_concrete_function

    def _append(self, owner: Any, node: Node, **kind: Any) -> Any:
        self._numbers[node] = len(self._proto.nodes)
        return self._add(owner, str(len(owner.children)), **kind)

    def _add(self, owner: Any, name: str, **kind: Any) -> Any:
        owner.children.add(node_id=len(self._proto.nodes), local_name=name)
        return self._proto.nodes.add(**kind)


def _user_object(identifier: str) -> dict[str, Any]:
    return {"identifier": identifier, "version": _VERSION}
