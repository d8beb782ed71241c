"""Entry points: each signature of the first model, matched with the same one of the second."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo

from graphwright_rewriters.formats.bundle import Bundle, names_in
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.graph import Graph
from graphwright_rewriters.graph.tensors import dtype_name
from graphwright_rewriters.inputs.supplied import tensor_named
from graphwright_rewriters.options import Options
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.verify.verdicts import DifferentError


@dataclass
class TensorNames:
    """The tensor that has each label in one model."""

    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)


@dataclass
class Entry:
    """One way to call both models. An input's label is its tensor's name in the first."""

    title: str
    first: TensorNames
    second: TensorNames
    """With no outputs here, they are the first model's nodes that nothing consumes."""
    aliases: dict[str, str] = field(default_factory=dict)
    """The label of each input that callers know by a key."""
    specs: dict[str, bytes] = field(default_factory=dict)
    """The dtype and shape of each of those, to tell whether another entry's key means the same."""
    composites: list[list[str]] = field(default_factory=list)
    """Lists of inputs in which the parts of a sparse or ragged one are known to be neighbours."""
    is_saved_function: bool = False
    key: str = ""
    """That of its signature, if it is one."""
    is_one_call: bool = False
    """Whether the second model needs every input, and has every effect whatever is fetched."""
    unfed: Collection[str] = ()
    """Inputs that this way of calling cannot feed, so that they keep their defaults."""
    may_fail_elsewhere: bool = False
    """Whether it leaves out outputs that fail, which the second model may compute all the same."""

    def is_meant_by(self, name: str, entries: Sequence[Entry]) -> bool:
        """Whether what a user says about the input of this name is for this one of the entries."""
        meant = (
            [entry for entry in entries if tensor_named(entry.first.inputs, name)]
            or [entry for entry in entries if name in entry.aliases]
            or [entry for entry in entries if entry.key or not entry.is_saved_function]
        )
        spec = self.specs.get(name)
        is_alike = spec is not None and any(entry.specs.get(name) == spec for entry in meant)
        return _plain(name) not in self.unfed and (is_alike or any(e is self for e in meant))


def entries_of(
    before: GraphModel, after: GraphModel, graph: Graph, options: Options
) -> list[Entry]:
    """`graph` is the first model's, and knows its interface."""
    named = {name: name for name in map(_plain, options.inputs)}
    if options.outputs or not before.signatures:
        outputs = {tensor.name: tensor.name for tensor in graph.outputs if options.outputs}
        return [Entry("", TensorNames(named, outputs), TensorNames(named, outputs))]
    assert isinstance(before, Bundle)
    entries = []
    for key, _, _ in before.signatures:
        ours = theirs = before.meta.signature_def[key]
        if isinstance(after, Bundle):
            theirs = _counterpart(after, key, ours, held=set(map(_plain, options.check.hold)))
        elif len(before.signatures) == 1:
            theirs = _as_frozen(ours, graph, after)
        entries.append(entry := _entry(key, ours, theirs, named))
        if call := before.calls_without_outputs.get(key):
            twins = after.calls_without_outputs if isinstance(after, Bundle) else {}
            entry.first.outputs[call], entry.second.outputs[call] = call, twins.get(key, call)
    return entries


def _as_frozen(ours: SignatureDef, graph: Graph, frozen: GraphModel) -> SignatureDef:
    """A frozen graph has no signatures. It keeps the tensors' names, or has nodes for the keys."""
    theirs, nodes = SignatureDef(), {node.name for node in frozen.graph_def.node}
    theirs.CopyFrom(ours)
    for key, info in theirs.inputs.items():
        if info.name and key in nodes and info.name.partition(":")[0] not in nodes:
            info.name = key
    for key, info in theirs.outputs.items():
        if info.name and key in nodes and not graph.main.get(key):
            info.name = key
    return theirs


def _counterpart(
    model: Bundle, key: str, ours: SignatureDef, held: Collection[str]
) -> SignatureDef:
    if key not in model.meta.signature_def:
        raise DifferentError(
            detail=f"the second has no signature {key!r}. Choose what to compare with `signatures`"
        )
    theirs = model.meta.signature_def[key]
    for role, old, new in (
        ("input", ours.inputs, theirs.inputs),
        ("output", ours.outputs, theirs.outputs),
    ):
        # An input whose value has been pinned is held for the check, and gone from the signature.
        pinned = {k for k in old if role == "input" and (k in held or _plain(old[k].name) in held)}
        if lost := sorted(old.keys() - new.keys() - pinned):
            raise DifferentError(detail=f"the second's {key!r} has no {role} {quoted(lost)}")
        for alias in sorted(old.keys() & new.keys()):
            if _form(old[alias]) != _form(new[alias]):
                raise DifferentError(
                    output=alias,
                    detail=f"the second's {key!r} declares it as {_form(new[alias])}, not "
                    f"{_form(old[alias])}",
                )
    if extra := sorted(theirs.inputs.keys() - ours.inputs.keys() - theirs.defaults.keys()):
        raise DifferentError(detail=f"only the second's {key!r} takes the input {quoted(extra)}")
    return theirs


def _form(info: TensorInfo) -> str:
    parts = len(list(names_in(info)))
    return dtype_name(info.dtype) + f" in {parts} tensors" * (parts > 1)


def _entry(key: str, ours: SignatureDef, theirs: SignatureDef, named: dict[str, str]) -> Entry:
    old, new = dict(_tensors(ours.inputs)), dict(_tensors(theirs.inputs))
    parts = ([_plain(name) for name in names_in(ours.inputs[k])] for k in sorted(ours.inputs))
    return Entry(
        f"the signature {key!r}",
        TensorNames({name: name for name in old.values()} | named, dict(_tensors(ours.outputs))),
        TensorNames(
            {name: new.get(alias, name) for alias, name in old.items()} | named,
            dict(_tensors(theirs.outputs)),
        ),
        aliases=old,
        specs={
            alias: TensorInfo(dtype=info.dtype, tensor_shape=info.tensor_shape).SerializeToString()
            for alias, info in ours.inputs.items()
        },
        key=key,
        composites=[names for names in parts if len(names) > 1],
    )


def _tensors(infos: Mapping[str, TensorInfo]) -> Iterator[tuple[str, str]]:
    """Each key with its tensor. The parts of a sparse or ragged value get numbers."""
    for key in sorted(infos):
        names = [_plain(name) for name in names_in(infos[key])]
        for number, name in enumerate(names):
            yield (f"{key}.{number}" if len(names) > 1 else key), name


def _plain(name: str) -> str:
    return name.removesuffix(":0")
