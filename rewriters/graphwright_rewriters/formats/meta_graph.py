"""A MetaGraph, or a GraphDef, with the checkpoint that lies beside it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, Self

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import Inspection, Interface, Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.formats.bundle import OP_SIGNATURES, Bundle
from graphwright_rewriters.formats.files.encoding import Source, encode, is_misread
from graphwright_rewriters.formats.files.folder import Files, assets_among, given_checkpoint
from graphwright_rewriters.formats.graph_def import GraphDraft, GraphModel
from graphwright_rewriters.formats.interface import keys
from graphwright_rewriters.formats.interface.annotate import guess_outputs, keep_references
from graphwright_rewriters.formats.model import Draft, Model, Purpose, Resolved
from graphwright_rewriters.formats.serving.export import left_out, to_frozen_graph, to_served_model
from graphwright_rewriters.formats.serving.setup import prepare_to_serve
from graphwright_rewriters.formats.state.completeness import absent_files, require_values
from graphwright_rewriters.formats.target_record import write_record
from graphwright_rewriters.graph.weights import Weights
from graphwright_rewriters.options import Options
from graphwright_rewriters.support.phrases import did_you_mean
from graphwright_rewriters.support.saved_files import FINGERPRINT, GRAPH_FILES
from graphwright_rewriters.targets import Feature

_TEXT_KINDS = {b"meta_graphs": SavedModel, b"graph_def": MetaGraphDef}
_TEXT_FIELD = re.compile(rb"^(?:\xef\xbb\xbf)?(meta_graphs|graph_def):? *[{<]", re.MULTILINE)
# A MetaGraph begins so. Trying to parse one as a SavedModel could copy all its weights.
_META_INFO_TAG = b"\x0a"


@dataclass(frozen=True)
class MetaGraphModel(Bundle, GraphModel):
    precedence = 40

    is_graph_def: bool = False
    """Whether it came as a GraphDef and a checkpoint, so that `meta` says nothing."""

    @classmethod
    def read(cls, source: Source, others: Files, options: Options) -> Model | None:
        parsed = parse_holder(source, MetaGraphDef)
        return parsed and cls._take_apart(*parsed, source, others, options)

    @classmethod
    def _take_apart(
        cls, whole: MetaGraphDef, weights: Weights, source: Source, others: Files, options: Options
    ) -> Self:
        """The model of a MetaGraph, which is left empty."""
        graph_def, meta = GraphDef(), MetaGraphDef()
        graph_def.CopyFrom(whole.graph_def)
        whole.ClearField("graph_def")
        meta.CopyFrom(whole)
        whole.Clear()
        known = [key for key in sorted(meta.signature_def) if key not in OP_SIGNATURES]
        for key in options.signatures:
            if key not in known:
                raise InvalidInputError(
                    ErrorReason.INVALID_OPTION,
                    f"{source.name} has no signature {key!r}.{did_you_mean(key, known)} "
                    f"It has: {known}.",
                )
        model = cls(graph_def, weights, source.name, source.form, meta=meta, other_files=others)
        return replace(model, chosen_signatures=tuple(options.signatures))

    @property
    def description(self) -> str:
        if self.is_graph_def:
            return f"{super().description} with a checkpoint"
        return "MetaGraph" + " with a checkpoint" * bool(self.checkpoint_files)

    @property
    def is_narrowed(self) -> bool:
        return bool(self.chosen_signatures)

    @property
    def files_nearby(self) -> Files:
        return self.other_files

    def inspect(self, size: int) -> Inspection:
        inspection = super().inspect(size)
        inspection.signatures.extend(signature.key for signature in self.signatures)
        keys.label(self, inspection)
        return inspection

    def resolve(self, options: Options, *, ends_training: bool) -> Resolved:
        """Any form that is asked for stands for one frozen graph. No key is left in the options."""
        form = options.form or (self.form if self.is_graph_def else Form.FORM_UNSPECIFIED)
        model, inputs, outputs = self, options.inputs, options.outputs
        is_served = ends_training or bool(form)
        warnings = keys.shadowed_keys(self, inputs, "inputs")
        warnings += keys.shadowed_keys(self, outputs, "outputs")
        if is_served and keys.has_keys(self, inputs, outputs):
            model = keys.narrowed(self, inputs, outputs, as_one_graph=bool(form))
            inputs = outputs = ()
        else:
            inputs = keys.as_tensor_names(self, inputs, "inputs")
            outputs = keys.as_tensor_names(self, outputs, "outputs")
        model = model._for_one_graph() if form else model
        source = Interface.SOURCE_MODEL if self.signatures else Interface.SOURCE_UNCONSUMED
        if is_served and not outputs and not model.signatures:
            with model.open() as graph:
                outputs, source = guess_outputs(graph, warnings), Interface.SOURCE_GUESSED
        options = replace(options, form=form, inputs=inputs, outputs=outputs)
        return Resolved(model, options, source, warnings, needs_freezing=bool(form))

    def resolve_comparison(self, second: Model, options: Options) -> tuple[Model, Model, Options]:
        """With keys among its inputs or outputs, a request compares the signatures with them."""
        inputs, outputs = options.inputs, options.outputs
        if not keys.has_keys(self, inputs, outputs):
            if isinstance(second, Bundle):
                return keys.cut_like(self, second, inputs), second, options
            is_frozen = type(second) is GraphModel and not outputs and not self._fits(second)
            return self._for_one_graph() if is_frozen else self, second, options
        other = second if isinstance(second, MetaGraphModel) and second.signatures else None
        narrow = keys.narrowed(self, inputs, outputs, as_one_graph=other is None)
        if other and len(narrow.requested_keys) < len(inputs) + len(outputs):
            # A result that was rewritten for these tensors has keys for them already.
            wanted = narrow.meta.signature_def[narrow.chosen_signatures[0]]
            theirs = other.meta.signature_def.get(narrow.chosen_signatures[0])
            if theirs and not (
                set(wanted.outputs) <= set(theirs.outputs)
                and set(wanted.inputs) <= set(theirs.inputs)
            ):
                second = keys.narrowed(other, inputs, outputs, as_one_graph=False)
        return narrow, second, replace(options, inputs=(), outputs=())

    def draft(self, purpose: Purpose, report: Report) -> Draft:
        return (_ServedDraft if purpose.ends_training else _WholeDraft)(self, purpose, report)

    def save(self, form: Form.ValueType) -> Files:
        self._assemble(message := MetaGraphDef())
        # A `.meta` goes on reading its vocabularies from where they lie.
        assets = assets_among(self.other_files)
        files = {name: content for name, content in self.other_files.items() if name not in assets}
        return {self.name: encode(message, self.form, self.weights), **files}

    def _assemble(self, meta: MetaGraphDef) -> None:
        meta.CopyFrom(self.meta)
        meta.graph_def.CopyFrom(self.graph_def)

    def _for_one_graph(self) -> Self:
        """Unless others are chosen, a frozen graph is of the default signature alone."""
        has_default = any(signature.key == keys.DEFAULT_SIGNATURE for signature in self.signatures)
        if has_default and not self.chosen_signatures:
            return replace(self, chosen_signatures=(keys.DEFAULT_SIGNATURE,))
        return self

    def _fits(self, frozen: GraphModel) -> bool:
        """Whether a frozen graph has the outputs of every signature."""
        nodes = {node.name for node in frozen.graph_def.node}
        return all(n.partition(":")[0] in nodes for _, _, names in self.signatures for n in names)


class _WholeDraft(GraphDraft[MetaGraphModel]):
    """All that the MetaGraph refers to is kept, so that the model can still be trained."""

    def __init__(self, original: MetaGraphModel, purpose: Purpose, report: Report) -> None:
        super().__init__(original, purpose, report)
        keep_references(self.program, self.model)
        report.warnings.extend(absent_files(self.model, self.program))

    def finish(self) -> Model:
        super().finish()
        if self.is_lowered or self.model.graph_def == self.original.graph_def:
            return self.model
        # Loaders do without a fingerprint, and one may prefer the graph in its other form.
        files = self.model.other_files
        if stale := [name for name in files if name in (FINGERPRINT, *GRAPH_FILES)]:
            self.report.warnings.append(left_out(stale))
        return replace(self.model, other_files={n: c for n, c in files.items() if n not in stale})


class _ServedDraft(GraphDraft[MetaGraphModel]):
    """The passes run on what serves the signatures, and that alone is kept."""

    def __init__(self, original: MetaGraphModel, purpose: Purpose, report: Report) -> None:
        super().__init__(original, purpose, report)
        model, graph, is_one = self.model, self.program, bool(purpose.options.form)
        self._restored, self._setup = prepare_to_serve(graph, model, as_one_graph=is_one)
        graph.gets_checkpoint = model.saved_model is not None and not (is_one or purpose.lowers)
        self.inputs, self._calls = list(graph.inputs), model.calls_without_outputs

    def finish(self) -> Model:
        self.store()
        result: GraphModel = self.model
        model, graph, warnings = self.model, self.program, self.report.warnings
        as_one_graph = bool(self.purpose.options.form)
        if self.purpose.is_complete:
            require_values(model, graph, self._restored, self._setup)
        if self.purpose.is_flat:
            graph.gets_checkpoint, graph.shared_signatures = False, []
        if as_one_graph and not self.is_lowered:
            frozen = to_frozen_graph(model, graph, self._setup, warnings)
            result = GraphModel(frozen, model.weights, "frozen.pb", Form.FORM_BINARY)
        elif not self.is_lowered:
            # What a SavedModel loses is no news to whoever gets a converted file.
            losses = warnings if self.purpose.options.target.has(Feature.TENSORFLOW) else []
            result = to_served_model(model, graph, self._setup, self._calls, losses)
        write_record(result.graph_def, self.record)
        is_renamed = as_one_graph and model.requested_keys
        self.report_tensors(graph.inputs if is_renamed else self.inputs)
        return result


def with_checkpoint(model: Model, others: Files) -> MetaGraphModel:
    """A GraphDef or a MetaGraph, with the checkpoint and the vocabularies that came beside it."""
    if type(model) is MetaGraphModel:
        bundle = replace(model, name=f"{model.name.removesuffix('.meta')}.meta")
    elif type(model) is GraphModel:
        bundle = MetaGraphModel(
            model.graph_def, model.weights, model.name, model.form, is_graph_def=True
        )
    else:
        raise InvalidInputError(
            ErrorReason.INVALID_OPTION,
            f"{model.name} ({model.description}) takes no checkpoint. Leave out `checkpoint`.",
        )
    title, parts = given_checkpoint(others)
    files = {bundle.checkpoint_prefix + suffix: content for suffix, content in parts.items()}
    return replace(bundle, other_files={**files, **assets_among(others)}, given_checkpoint=title)


def parse_holder(source: Source, kind: Any) -> tuple[Any, Weights] | None:
    """The file as a `SavedModel` or as a `MetaGraphDef`, if it is one of that kind."""
    if source.is_text:
        match = _TEXT_FIELD.search(source.content)
        return source.parse_with_weights(kind) if match and _TEXT_KINDS[match[1]] is kind else None
    if kind is SavedModel and source.content[:1] == _META_INFO_TAG:
        return None
    try:
        message, weights = source.parse_with_weights(kind)
    except InvalidInputError:
        return None
    metas = message.meta_graphs if kind is SavedModel else [message]
    has_graph = not is_misread(message) and any(meta.graph_def.node for meta in metas)
    return (message, weights) if has_graph else None
