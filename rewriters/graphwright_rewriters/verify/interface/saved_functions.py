"""The functions of a SavedModel's Python objects, which callers reach without any signature."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from graphwright_rewriters.formats.bundle import Bundle, python_arguments, python_results
from graphwright_rewriters.graph import Function, Node, Tensor
from graphwright_rewriters.graph.arrays import is_identical
from graphwright_rewriters.graph.calls import Call, calls_of
from graphwright_rewriters.graph.edits import add_node
from graphwright_rewriters.graph.tensors import recorded_shape, shape_to_proto
from graphwright_rewriters.graph.traits import CALL_OPS
from graphwright_rewriters.graph.walk import reach
from graphwright_rewriters.graph.weights import digest
from graphwright_rewriters.isolation.sanitize import forbidden_nodes
from graphwright_rewriters.verify.interface.signatures import Entry, TensorNames
from graphwright_rewriters.verify.state.loaded_graph import LoadedModel
from graphwright_rewriters.verify.verdicts import DifferentError

# The loader runs these itself, to make, fill and restore the objects.
_LOADERS_OWN = re.compile("_create_resource|_initialize|_destroy_resource|trace_[0-9]+")


class _Saved(NamedTuple):
    function: Function
    captures: list[Node | None]
    """The top-level node that stands for each object that it is bound to, if there is one."""


def saved_function_entries(
    first: LoadedModel, second: LoadedModel
) -> tuple[list[Entry], list[str]]:
    """An entry for each saved function that may have changed, and the paths of any with none.

    Each function gets a call at the top level of both graphs.
    """
    old, new = _saved_functions(first), _saved_functions(second)
    if not old or _are_signatures(new):
        return [], []
    names = {saved.function.name for saved in old.values()}
    entries, unreachable = [], []
    for path, saved in old.items():
        twin = new.get(path)
        if twin is None:
            raise DifferentError(
                detail=f"the second has no saved function {path!r}. To compare signatures alone, "
                "name them with `signatures`"
            )
        if not saved.function.results.inputs and not saved.function.control_outputs:
            continue
        if _is_unchanged(saved, twin, names) or (_is_signature(saved) and _is_signature(twin)):
            continue
        if _arity(saved) != _arity(twin):
            raise DifferentError(
                detail=f"the saved function {path!r} has other arguments or results"
            )
        if None in (*saved.captures, *twin.captures):
            unreachable.append(path)
            continue
        ours, theirs = _add_call(saved, path), _add_call(twin, path)
        theirs.inputs = dict(zip(ours.inputs, theirs.inputs.values(), strict=True))
        title, in_order = f"the saved function {path!r}", [list(ours.inputs)]
        entries.append(Entry(title, ours, theirs, composites=in_order, is_saved_function=True))
    return entries, unreachable


def python_entries(second: LoadedModel, entries: Sequence[Entry]) -> list[Entry]:
    """Each signature of a frozen model again, where Python runs other nodes than a session does."""
    functions, model = _saved_functions(second), second.model
    if not isinstance(model, Bundle) or not functions or not _are_signatures(functions):
        return []
    pairs = ((entry, functions.get(f"signatures.{entry.key}")) for entry in entries)
    return [
        _as_called_from_python(entry, saved, model.meta.signature_def[entry.key])
        for entry, saved in pairs
        if saved and not _is_run_by_sessions(saved) and _may_run(saved, second)
    ]


def _as_called_from_python(entry: Entry, saved: _Saved, signature: SignatureDef) -> Entry:
    arguments, results = (
        [name.removesuffix(":0") for name in names]
        for names in (python_arguments(signature).values(), python_results(signature))
    )
    title = f"the function of {entry.title}"
    if None in saved.captures or _arity(saved) != (len(arguments), len(results)):
        raise DifferentError(detail=f"in the second, {title} does not fit that signature")
    flags = (node.name for node in saved.function.graph.main.with_op("PlaceholderWithDefault"))
    unfed = {*flags, *entry.first.inputs} - {*arguments, *entry.aliases.values()}
    call = _add_call(saved, entry.key)
    fed = dict(zip(arguments, call.inputs, strict=True))
    # With no results, the call itself is what is run.
    fetched = dict(
        zip(results or entry.second.outputs.values(), call.outputs.values(), strict=False)
    )
    ours = TensorNames(
        {label: fed.get(name, name) for label, name in entry.second.inputs.items()},
        {label: fetched[name] for label, name in entry.second.outputs.items()},
    )
    return replace(
        entry, title=title, second=ours, is_saved_function=True, is_one_call=True, unfed=unfed
    )


def _are_signatures(paths: Iterable[str]) -> bool:
    """A frozen model offers nothing else."""
    return all(path.startswith("signatures.") for path in paths)


def _may_run(saved: _Saved, loaded: LoadedModel) -> bool:
    """Only at the top level can something be fed in the place of an op that is never run."""
    return forbidden_nodes(loaded.graph).keys().isdisjoint(saved.function.nodes())


def _is_run_by_sessions(saved: _Saved) -> bool:
    """Whether the top level calls the function, on the variables that Python binds it to."""
    variables = [node for node in saved.captures if node and node.op == "VarHandleOp"]
    given = ([n for n, _ in call.arguments if n.op == "VarHandleOp"] for call in _calls_to(saved))
    return variables in given


def _calls_to(saved: _Saved) -> list[Call]:
    calls = map(calls_of, saved.function.graph.main.with_op(*CALL_OPS))
    return [call for call in calls if call and call.functions == [saved.function]]


def _saved_functions(loaded: LoadedModel) -> dict[str, _Saved]:
    """Each function, by the shortest path of attributes that leads to it."""
    model, library = loaded.model, loaded.graph.functions
    if not isinstance(model, Bundle) or not model.meta.object_graph_def.nodes:
        return {}
    bindings = model.meta.object_graph_def.concrete_functions
    holders = _holders(loaded, model)
    paths: dict[str, str] = {}
    for path, saved in _objects(model.meta.object_graph_def.nodes):
        for number, name in enumerate(_traces(saved)):
            paths.setdefault(name, f"{path}.{number}" if number else path)
    return {
        path: _Saved(library[name], [holders.get(number) for number in bindings[name].bound_inputs])
        for name, path in paths.items()
        if name in library and name in bindings and not library[name].is_template
    }


def _traces(saved: Any) -> list[str]:
    bare = saved.bare_concrete_function.concrete_function_name
    return list(filter(None, [*saved.function.concrete_functions, bare]))


def _objects(nodes: Any) -> Iterator[tuple[str, Any]]:
    paths, pending = {0: ""}, [0]
    for number in pending:
        yield paths[number], nodes[number]
        for child in nodes[number].children:
            is_new = child.node_id not in paths and 0 <= child.node_id < len(nodes)
            if is_new and not _LOADERS_OWN.fullmatch(child.local_name):
                paths[child.node_id] = f"{paths[number]}.{child.local_name}".lstrip(".")[-200:]
                pending.append(child.node_id)


def _holders(loaded: LoadedModel, model: Bundle) -> dict[int, Node | None]:
    """The top-level node of each variable, table, constant and asset, by the object's number."""
    main, objects = loaded.graph.main, model.meta.object_graph_def
    assets = model.meta.asset_file_def
    holders: dict[int, Node | None] = {}
    for node in main.with_op(*CALL_OPS):
        call = calls_of(node)
        if call and (name := call.functions[0].name) in objects.concrete_functions:
            bound = reversed(objects.concrete_functions[name].bound_inputs)
            holders.update(zip(bound, (t.node for t in reversed(call.arguments)), strict=False))
    holders.update((number, main.get(name)) for number, name in loaded.restored.objects.items())
    for number, saved in enumerate(objects.nodes):
        if saved.HasField("constant"):
            holders[number] = main.get(saved.constant.operation)
        elif saved.HasField("asset") and 0 <= (i := saved.asset.asset_file_def_index) < len(assets):
            holders[number] = main.get(assets[i].tensor_info.name.removesuffix(":0"))
        elif saved.HasField("resource") and not holders.get(number):
            holders[number] = _made_resource(loaded, saved, objects.nodes)
    return holders


def _made_resource(loaded: LoadedModel, saved: Any, nodes: Any) -> Node | None:
    """The top-level table that the object's own maker also makes, by its shared name or its own."""
    makers = (c.node_id for c in saved.children if c.local_name == "_create_resource")
    names = (n for i in makers if 0 <= i < len(nodes) for n in _traces(nodes[i]))
    made = [n for body in filter(None, map(loaded.graph.functions.get, names)) for n in body]
    shared = {node.attr("shared_name") for node in made} - {None, b""}
    private = {(node.op, node.name) for node in made if node.types.gives_handle and not shared}
    twins = (
        n for n in loaded.graph.main if n.attr("shared_name") in shared or (n.op, n.name) in private
    )
    return next(twins, None)


def _is_signature(saved: _Saved) -> bool:
    """Whether the top level calls it on what callers feed, so that a signature covers it."""
    return "signature_wrapper" in saved.function.name and bool(_calls_to(saved))


def _is_unchanged(old: _Saved, new: _Saved, checked_apart: set[str]) -> bool:
    ours, theirs = old.function.graph, new.function.graph

    def callees(node: Node) -> list[Node]:
        names = (name for other in node.scope for name in other.called_functions())
        return [ours.functions[name].results for name in names if name not in checked_apart]

    bodies = (ours.functions[node.scope.name] for node in reach([old.function.results], callees))
    return (
        old.function.name == new.function.name
        and all((twin := theirs.functions.get(f.name)) and _is_same_body(f, twin) for f in bodies)
        and len(old.captures) == len(new.captures)
        and all(map(_holds_the_same, old.captures, new.captures))
    )


def _is_same_body(old: Function, new: Function) -> bool:
    """Copies of a constant count as one, or the default pipeline would have every function run."""
    parts = ("signature", "attr", "arg_attr", "control_ret")
    return old.proto == new.proto or (
        all(getattr(old.proto, part) == getattr(new.proto, part) for part in parts)
        and _outline(old) == _outline(new)
    )


def _outline(function: Function) -> dict[str, object]:
    def described(node: Node) -> object:
        controls = {source.name for source in node.controls}
        inputs = [described(t.node) if t.node.op == "Const" else t.name for t in node.inputs]
        return node.op, node.device, _attributes(node), inputs, controls

    return {
        node.name: described(node) for node in function if node.op != "Const" or node.control_users
    }


def _attributes(node: Node) -> dict[str, object]:
    return dict(node.proto.attr) | ({"value": _value(node)} if node.op == "Const" else {})


def _value(node: Node) -> str | None:
    """The two graphs may have different handles for one weight."""
    stored = node.proto.attr.get("value")
    return stored and digest(node.scope.graph.weights.pieces(stored))


def _holds_the_same(old: Node | None, new: Node | None) -> bool:
    if old is None or new is None:
        return old is new
    ours, theirs = (node.scope.graph.variables.get(node.name) for node in (old, new))
    if ours is None or theirs is None:
        return ours is theirs and old.op == new.op and _value(old) == _value(new)
    return is_identical(ours, theirs)


def _arity(saved: _Saved) -> tuple[int, int]:
    function = saved.function
    return len(function.arguments) - len(saved.captures), len(function.results.inputs)


def _add_call(saved: _Saved, path: str) -> TensorNames:
    function = saved.function
    main, signature = function.graph.main, function.proto.signature
    prefix = re.sub(r"[^A-Za-z0-9_.]", "_", f"saved.{path}")
    arguments = []
    for argument in function.arguments[: max(_arity(saved)[0], 0)]:
        attrs = {
            "dtype": AttrValue(type=argument.attr("T")),
            "shape": AttrValue(shape=shape_to_proto(recorded_shape(argument.proto))),
        }
        arguments.append(add_node(main, "Placeholder", f"{prefix}/{argument.name}", [], attrs))
    attrs = {
        "f": AttrValue(func={"name": function.name}),
        "Tin": AttrValue(list={"type": [arg.type for arg in signature.input_arg]}),
        "Tout": AttrValue(list={"type": [arg.type for arg in signature.output_arg]}),
    }
    inputs = [Tensor(node) for node in (*arguments, *saved.captures) if node]
    call = add_node(main, "StatefulPartitionedCall", prefix, inputs, attrs)
    results = {f"result {n}": Tensor(call, n).name for n in range(len(signature.output_arg) or 1)}
    return TensorNames({fed.name: fed.name for fed in arguments}, results)
