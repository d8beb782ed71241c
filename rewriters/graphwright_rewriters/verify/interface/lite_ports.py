"""The match of a TFLite file's signatures, inputs and outputs to those of its original."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from graphwright_rewriters.formats.interface.keys import DEFAULT_SIGNATURE, match_names
from graphwright_rewriters.formats.tflite.model import LiteModel
from graphwright_rewriters.inputs.values import InputSpec
from graphwright_rewriters.lite.outline import Port
from graphwright_rewriters.support.phrases import quoted
from graphwright_rewriters.verify.interface.signatures import Entry
from graphwright_rewriters.verify.verdicts import DifferentError, UnverifiableError


def entries_in(model: LiteModel, entries: list[Entry], notes: list[str]) -> list[Entry]:
    """Each with the key of the file's signature that is to answer for it.

    The converter drops the `serve` of a Keras export as a copy, so one that is lost is held
    against another with the same inputs and outputs.
    """
    if "" in model.outline.signatures and len(entries) > 1:
        entries = sorted(entries, key=lambda entry: entry.key != DEFAULT_SIGNATURE)[:1]
        notes.append(f"The TFLite file has no signatures, so only {entries[0].key!r} was compared.")
    kept = {_keys_of(e): e.key for e in entries if model.signature_for(e.key) is not None}
    found = []
    for entry in entries:
        if model.signature_for(entry.key) is not None:
            found.append(entry)
        elif twin := kept.get(_keys_of(entry)):
            notes.append(f"The TFLite file has no signature {entry.key!r}. {twin!r} stood in.")
            found.append(replace(entry, key=twin))
        else:
            raise DifferentError(
                detail=f"the second has no signature {entry.key!r}. Choose what to compare with "
                "`signatures`"
            )
    return found


def input_ports(
    ports: Mapping[str, Port], inputs: Mapping[str, InputSpec], narrowed: Collection[str | None]
) -> dict[str, str]:
    """The port of each label. The `narrowed` ones were given a shape or a value by the user."""
    found = match_names(_tensors(ports), {label: (i.alias, label) for label, i in inputs.items()})
    if extra := [name for name in ports if name not in found.values()]:
        raise UnverifiableError(
            f"Only the TFLite file has the input {quoted(extra)}. Inputs are matched by name."
        )
    for label, spec in inputs.items():
        if label in found:
            _check_alike(ports[found[label]], spec, may_narrow=label in narrowed)
        elif spec.alias and label not in narrowed:
            raise DifferentError(detail=f"the second has no input {spec.alias!r}")
    return found


def output_ports(
    ports: Mapping[str, Port], tensors: Mapping[str, str], *, has_keys: bool
) -> dict[str, str]:
    """The port of each label, which is a key or else the name of its tensor."""
    found = match_names(
        _tensors(ports), {k: (k if has_keys else "", name) for k, name in tensors.items()}
    )
    if lost := [label for label in tensors if label not in found]:
        problem = f"has no output {quoted(lost)}, only {quoted(list(ports))}"
        if has_keys:
            raise DifferentError(detail=f"the second {problem}")
        raise UnverifiableError(f"The TFLite file {problem}. Choose among those with `outputs`.")
    return found


def _tensors(ports: Mapping[str, Port]) -> dict[str, str]:
    return {name: port.tensor for name, port in ports.items()}


def _keys_of(entry: Entry) -> tuple[frozenset[str], frozenset[str]]:
    return frozenset(entry.aliases), frozenset(entry.first.outputs)


def _check_alike(port: Port, spec: InputSpec, *, may_narrow: bool) -> None:
    name = spec.key
    dtype = "string" if spec.is_string else spec.dtype.name
    if port.dtype != dtype:
        raise DifferentError(output=name, detail=f"the input is {port.dtype}, not {dtype}")
    if misfit := spec.shape_misfit(port.shape, may_narrow=may_narrow):
        advice = "To compare them at one shape, give `check.shapes`"
        raise DifferentError(output=name, detail=f"{misfit}. {advice}")
