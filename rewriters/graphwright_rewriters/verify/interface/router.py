"""Sample routing: the entry points that get each sample. One that none takes is refused."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorflow.core.framework.types_pb2 import DT_STRING

from graphwright_protos._messages.serving_requests import are_examples
from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import Sample
from graphwright_rewriters.formats.interface.keys import DEFAULT_SIGNATURE
from graphwright_rewriters.graph import Graph, Tensor
from graphwright_rewriters.graph.interface import needed_nodes
from graphwright_rewriters.graph.tensors import numpy_dtype
from graphwright_rewriters.graph.traits import PLACEHOLDER_OPS
from graphwright_rewriters.inputs import samples, supplied, texts
from graphwright_rewriters.inputs.usage import UsageAnalysis
from graphwright_rewriters.inputs.values import InputSpec
from graphwright_rewriters.options import Check
from graphwright_rewriters.support.phrases import did_you_mean, quoted
from graphwright_rewriters.support.sample_messages import SampleError, errors_about, invalid_sample
from graphwright_rewriters.verify.interface.signatures import Entry

TWINS = {DEFAULT_SIGNATURE, "serve"}
"""A Keras export has one function under both keys."""


class Router:
    """Matches samples, shapes and held values to the entry points that they are meant for."""

    def __init__(self, entries: Sequence[Entry], graph: Graph, usages: UsageAnalysis) -> None:
        """The graph is the first model's."""
        self._entries, self._graph, self._usages = entries, graph, usages

    def checks(self, check: Check) -> list[Check]:
        """For each entry, the options without what they say about the inputs of the others."""
        given, held_back = self._routed(samples.named(check)), self._routed(check.held_back)

        def own(entry: Entry, settings: Mapping[str, Any]) -> dict[str, Any]:
            is_alone = len(self._entries) == 1
            return {k: v for k, v in settings.items() if is_alone or self._is_for(entry, k)}

        return [
            replace(
                check,
                samples=[part for part, takers in given if any(e is entry for e in takers)],
                held_back=[part for part, takers in held_back if any(e is entry for e in takers)],
                shapes=own(entry, check.shapes),
                hold=own(entry, check.hold),
            )
            for entry in self._entries
        ]

    def _routed(self, given: Iterable[Sample]) -> list[tuple[Sample, list[Entry]]]:
        routes = []
        for sample in given:
            with errors_about(samples.label_of(sample)):
                routes += self._routes(sample)
        return routes

    def _is_for(self, entry: Entry, name: str) -> bool:
        """A signature may read a placeholder, such as a flag, that it does not list."""
        entries = self._entries
        if self._needs(entry, name):
            return True
        is_listed = any(
            supplied.tensor_named(e.first.inputs, name) or name in e.aliases for e in entries
        )
        is_for_others = not is_listed and any(self._needs(other, name) for other in entries)
        return not is_for_others and entry.is_meant_by(name, entries)

    def _needs(self, entry: Entry, name: str) -> bool:
        find, names = self._graph.main.find_tensor, entry.first
        tensor = find(name)
        if not (entry.key and tensor and tensor.node.op in PLACEHOLDER_OPS) or name in entry.unfed:
            return False
        roots = [output.node for output in map(find, names.outputs.values()) if output]
        return tensor.node in needed_nodes(roots, filter(None, map(find, names.inputs.values())))

    def _routes(self, sample: Sample) -> list[tuple[Sample, list[Entry]]]:
        """The sample whole, or else its parts, if it has the inputs of several signatures."""
        names, entries = samples.input_names(sample), self._entries
        if sample.signature and any(entry.key for entry in entries):
            return [(sample, self._for_unnamed(sample, self._of_signature(sample)))]
        usual = [entry for entry in entries if entry.key or not entry.is_saved_function]
        if sample.is_batch and samples.are_positions(names):
            return [(sample, _like_default([e for e in usual if self._reads(e, sample)] or usual))]
        if names in ([], [""]) or len(entries) == 1:
            return [(sample, self._for_unnamed(sample, usual))]
        taken = [frozenset(n for n in names if entry.is_meant_by(n, entries)) for entry in entries]
        left = sorted(set(names).difference(*taken))
        if left and sample.is_batch:  # Reading it tells whether those are labels or mistakes.
            most = max(taken, key=len)
            return [(sample, [e for e, own in zip(entries, taken, strict=True) if own == most])]
        if left:
            raise SampleError(f"has {quoted(left)}, which no signature takes. Leave it out.")
        return [
            (
                samples.part_of(sample, part),
                [entry for entry, own in zip(entries, taken, strict=True) if own == part],
            )
            for part in dict.fromkeys(taken)
            if not any(part < other for other in taken)
        ]

    def _of_signature(self, sample: Sample) -> list[Entry]:
        named = next((entry for entry in self._entries if entry.key == sample.signature), None)
        if not named:
            keys = sorted({entry.key for entry in self._entries if entry.key})
            raise SampleError(
                f"is for the signature {sample.signature!r}, and those in use are {quoted(keys)}."
                f"{did_you_mean(sample.signature, keys)} Leave it out, or change `signatures`.",
            )
        return [
            entry
            for entry in self._entries
            if entry.key == named.key
            or ({entry.key, named.key} == TWINS and entry.specs == named.specs)
        ]

    def _for_unnamed(self, sample: Sample, entries: list[Entry]) -> list[Entry]:
        """Those with one input for a value that names none. If none has, reading it says so."""
        if samples.input_names(sample) != [""]:
            return entries
        if sample.strings and texts.is_text(sample.strings[""]) and len(entries) > 1:
            return _like_default(self._for_text(sample, entries))
        fit = [entry for entry in entries if len(self._inputs(entry, sample)) == 1] or entries
        if sample.strings:
            holds_examples = are_examples(sample.strings[""].values)
            if holds_examples and not any(map(any, (self._parsers(e, sample) for e in entries))):
                raise SampleError(
                    "holds `tf.Example`s, and the model parses none. Save their features as arrays "
                    "under the inputs' names with `numpy.savez`.",
                )
            fit = [e for e in fit if self._takes_examples(e, sample) == holds_examples] or fit
        return _like_default(fit)

    def _for_text(self, sample: Sample, entries: list[Entry]) -> list[Entry]:
        """Those for which its header names the most, and of them those that can read it."""
        strings = sample.strings[""]
        counts = [texts.columns_named(strings, self._described(e).values()) for e in entries]
        named = [
            entry for entry, count in zip(entries, counts, strict=True) if count == max(counts)
        ]
        return [entry for entry in named if self._reads(entry, sample)] or named

    def _reads(self, entry: Entry, sample: Sample) -> bool:
        try:
            return bool(supplied.read_sample(self._described(entry), sample))
        except InvalidInputError:
            return False

    def _described(self, entry: Entry) -> dict[str, InputSpec]:
        """Its inputs, as far as they are known before its outputs are looked at."""
        inputs = {}
        for key, label in entry.aliases.items():
            tensor = self._graph.main.find_tensor(entry.first.inputs[label])
            if tensor and (dtype := numpy_dtype(tensor.dtype)) is not None:
                shape, usage = self._usages.static_shape(tensor), self._usages.of(tensor)
                inputs[key] = InputSpec(key, dtype, shape, usage=usage)
        return inputs

    def _inputs(self, entry: Entry, sample: Sample) -> list[Tensor]:
        """Those that are strings if the sample is, and else the others."""
        found = map(self._graph.main.find_tensor, entry.first.inputs.values())
        tensors = filter(None, found) if entry.key else self._graph.inputs
        return [t for t in tensors if (t.dtype == DT_STRING) == bool(sample.strings)]

    def _parsers(self, entry: Entry, sample: Sample) -> list[str]:
        parsers = (self._usages.of(tensor).parser for tensor in self._inputs(entry, sample))
        return [parser.op for parser in parsers if parser]

    def _takes_examples(self, entry: Entry, sample: Sample) -> bool:
        return any("Example" in op for op in self._parsers(entry, sample))


def _like_default(entries: list[Entry]) -> list[Entry]:
    default = next((entry for entry in entries if entry.key == DEFAULT_SIGNATURE), None)
    return [e for e in entries if not default or [*e.specs.values()] == [*default.specs.values()]]


def require_runs(checks: Sequence[Check], failures: Sequence[Mapping[str, str]]) -> None:
    """For each entry: its options, and by name the samples that the first model failed on."""
    tried = [(s, f) for check, f in zip(checks, failures, strict=True) for s in check.samples]
    ran = {sample.name for sample, failed in tried if sample.name not in failed}
    for sample, failed in tried:
        if sample.name not in ran and not sample.made_up:
            raise invalid_sample(failed[sample.name])
