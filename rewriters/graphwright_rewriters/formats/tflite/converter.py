"""Writing a TFLite file with TensorFlow's converter, which may crash, and keeps its memory."""

from __future__ import annotations

import time
from dataclasses import replace

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from graphwright_protos.errors import InvalidInputError
from graphwright_protos.v1.report_pb2 import Count, Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, Form
from graphwright_rewriters.formats.files.folder import Files
from graphwright_rewriters.formats.graph_def import GraphModel
from graphwright_rewriters.formats.interface.keys import DEFAULT_SIGNATURE
from graphwright_rewriters.formats.model import Artifact, Converter, Model, Purpose, Resolved
from graphwright_rewriters.formats.safe_files import safe_saved_model, write_files
from graphwright_rewriters.formats.saved_model import SavedModelFolder
from graphwright_rewriters.formats.tflite.diagnostics import Failure, explained
from graphwright_rewriters.formats.tflite.model import FILE_NAME
from graphwright_rewriters.formats.wrap import as_saved_model, with_assets_inside
from graphwright_rewriters.graph.exporter import store_graph
from graphwright_rewriters.isolation.supervisor import Process, Role, StoppedError
from graphwright_rewriters.lite.flatbuffer import spooled, starting_at, with_aliases
from graphwright_rewriters.lite.outline import read_outline
from graphwright_rewriters.options import Options, Shapes
from graphwright_rewriters.rewriting import Builder, Rewriter
from graphwright_rewriters.support import buffers
from graphwright_rewriters.support.disk_space import lack_of_space
from graphwright_rewriters.targets import LITERT

MAX_SECONDS = 1800


class LiteConverter(Converter):
    """It is given a SavedModel with all the signatures, and not one frozen graph."""

    form = Form.FORM_TFLITE
    name = "TFLite's converter"
    target = LITERT
    default_pipeline = "tflite"
    legalization = (
        "inline_functions(for_converters=false) prune widen_floats upgrade_loops replace_lists "
        "inline_functions prune"
    )

    def resolve(self, model: Model, options: Options) -> Resolved:
        resolved = model.resolve(replace(options, form=Form.FORM_UNSPECIFIED), ends_training=True)
        if not isinstance(model, GraphModel):
            raise InvalidInputError(
                ErrorReason.INVALID_OPTION,
                f"{model.name} ({model.description}) cannot become a TFLite file. Give a graph.",
            )
        is_cut = bool(options.inputs or options.outputs)
        return resolved._replace(
            options=replace(resolved.options, form=Form.FORM_UNSPECIFIED),
            needs_freezing=is_cut or not (isinstance(model, SavedModelFolder) and model.signatures),
        )

    def source_for(self, model: Model, purpose: Purpose) -> Model:
        assert isinstance(model, GraphModel)
        saved = as_saved_model(model)
        return with_assets_inside(saved) if purpose.ends_training else saved

    def convert(self, edited: Artifact, original: Model, options: Options, report: Report) -> Files:
        """The report gets a row for the file, with the ops that it has."""
        assert isinstance(edited, SavedModelFolder) and isinstance(original, GraphModel)
        start = time.perf_counter()
        try:
            with Process(Role("gw-converter")) as process:
                content = process.call(_convert, edited, options.check.shapes, seconds=MAX_SECONDS)
        except StoppedError as error:
            advice = "Convert one part at a time with `signatures` or `outputs`."
            raise _cannot_convert(f"It {error}. {advice}") from None
        if isinstance(content, Failure):
            names = {node.name for node in original.graph_def.node}
            raise _cannot_convert(explained(content, edited, names, report))
        ops = read_outline(buffers.view(content)).ops
        report.passes.add(
            name=self.name,
            seconds=time.perf_counter() - start,
            nodes_before=report.diff.after.nodes,
            nodes_after=ops.total(),
            changes=[Count(name=op, count=count) for op, count in ops.most_common()],
        )
        return {FILE_NAME: content}


def _convert(model: SavedModelFolder, shapes: Shapes) -> buffers.Content | Failure:
    """The model is this process's own copy."""
    keys = [signature.key for signature in model.signatures]
    if not keys:
        raise _cannot_convert("The model has no signature. Name its outputs with `outputs`.")
    aliases = _aliases(model, keys)
    keys = [key for key in keys if key not in aliases]
    _bypass_relays(model.graph_def)
    _drop_unread_writes(model)
    write_files(safe_saved_model(model))
    try:
        tags = list(model.meta.meta_info_def.tags)
        content = tf.lite.TFLiteConverter.from_saved_model(".", keys, tags).convert()
    except MemoryError:
        raise
    except Exception as error:  # The loader and the converter raise errors of every kind.
        if lack_of_space(error):
            raise
        return Failure.of(error)
    return spooled(with_aliases(starting_at(content, shapes), aliases))


def _bypass_relays(graph_def: GraphDef) -> None:
    """Where signatures share nodes, one's input is another's default, and there a shape is lost."""
    inputs = {node.name for node in graph_def.node if node.op == "Placeholder"}
    for node in graph_def.node:
        if node.op == "PlaceholderWithDefault" and inputs.issuperset(node.input):
            node.op, node.attr["T"].type = "Identity", node.attr["dtype"].type
            for name in ("dtype", "shape"):
                node.attr.pop(name, None)


def _drop_unread_writes(model: SavedModelFolder) -> None:
    """TensorFlow 1's set-up puts an asset's name in a variable, and the converter refuses that."""
    with model.open() as graph:
        rewriter, outputs = Rewriter(graph), {tensor.node for tensor in graph.outputs}
        for variable in graph.main.with_op("VariableV2"):
            users = [user for user, _ in variable.uses]
            is_unread = all(user.op == "Assign" and not user.uses for user in users)
            if is_unread and outputs.isdisjoint([variable, *users]):
                for user in users:
                    rewriter.reset(user, Builder(user).op("NoOp"))
        store_graph(graph)


def _aliases(model: SavedModelFolder, keys: list[str]) -> dict[str, str]:
    """The signatures that are another's function, as a Keras export's `serve` is, with that one.

    The converter would make a copy for each, and then fails on any loop.
    """
    functions, owners = model.signature_functions, dict[str, str]()
    ordered = sorted(functions.keys() & keys, key=lambda key: (key != DEFAULT_SIGNATURE, key))
    found = {key: owners.setdefault(functions[key], key) for key in ordered}
    return {key: owner for key, owner in found.items() if key != owner}


def _cannot_convert(problem: str) -> InvalidInputError:
    message = f"{LiteConverter.name} gave no file. {problem}"
    return InvalidInputError(ErrorReason.CANNOT_CONVERT, message)
