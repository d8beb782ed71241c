"""What the engine does differently for a graph and for an HLO module."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Interface, Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, RewriteOptions
from graphwright_rewriters import limits
from graphwright_rewriters.analysis.outputs import likely_outputs
from graphwright_rewriters.corert.program import Program
from graphwright_rewriters.diff.graphs import diff_graphs
from graphwright_rewriters.diff.inspection import inspect_graph
from graphwright_rewriters.diff.modules import diff_modules, inspect_module
from graphwright_rewriters.formats import GraphModel, HloModel, Model, opening
from graphwright_rewriters.formats.metagraph import MetaGraphModel
from graphwright_rewriters.formats.mlir import LoweredModel
from graphwright_rewriters.formats.serving import to_frozen_graph, to_served_model
from graphwright_rewriters.graph import Graph
from graphwright_rewriters.graph.check import check_scope
from graphwright_rewriters.graph.tensors import VARIABLE_OPS
from graphwright_rewriters.hlo import Module
from graphwright_rewriters.hlo.check import check_module
from graphwright_rewriters.limits import MAX_LISTED
from graphwright_rewriters.passes.base import GraphPass, HloPass, Pass
from graphwright_rewriters.pipeline import parse_pipeline, run_passes


def default_pipeline(model: Model) -> str:
    return "prepare_cpu_parallelism" if isinstance(model, HloModel) else "training"


def check(model: Model, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> None:
    """Raise unless the model is well formed, and has these inputs and outputs."""
    if isinstance(model, HloModel):
        _open_module(model, inputs, outputs)
    else:
        with _open_graph(model, inputs, outputs):
            pass


def check_same_kind(first: Model, second: Model) -> None:
    if isinstance(first, HloModel) != isinstance(second, HloModel):
        raise InvalidInputError(
            ErrorReason.UNSUPPORTED_FORMAT,
            f"{first.name} ({first.description}) cannot be compared with {second.name} "
            f"({second.description}). Give two graphs, or two HLO modules.",
        )


def edit(
    model: Model,
    passes: Sequence[Pass],
    options: RewriteOptions,
    report: Report,
    progress: Callable[[str], None] = lambda stage: None,
) -> Model | LoweredModel:
    """Run passes over a copy of the model, and add what they did to the report."""
    for step in passes:
        if not isinstance(step, HloPass if isinstance(model, HloModel) else GraphPass):
            raise InvalidInputError(
                ErrorReason.INVALID_PIPELINE,
                f"The pass {step.name} does not work on {model.name} ({model.description}). "
                f"The default pipeline for it is {default_pipeline(model)}.",
            )
    if isinstance(model, HloModel):
        module = _open_module(model.copy(), options.inputs, options.outputs)
        names = [parameter.name for parameter in module.entry.parameters]
        report.interface.CopyFrom(
            _interface(names, [module.entry.root.name], Interface.SOURCE_MODEL)
        )
        report.passes.extend(run_passes(module, passes, progress)[0])
        edited = module.store()
        if edited == model.module:
            return model
        if model.has_buffer_assignment:
            report.warnings.append("The buffer assignment was for the old module, and is dropped.")
        return model.with_module(edited)
    result, serving = model.copy(), is_for_serving(model, passes)
    one_graph = serving and bool(options.form)
    with _open_graph(result, options.inputs, options.outputs) as graph:
        setup = []
        if isinstance(result, MetaGraphModel) and serving:
            setup = opening.prepare_to_serve(graph, result, as_one_graph=one_graph)
        elif isinstance(result, MetaGraphModel):
            opening.keep_references(graph, result)
        source = Interface.SOURCE_MODEL if model.signatures else Interface.SOURCE_UNCONSUMED
        source = Interface.SOURCE_REQUEST if options.outputs else source
        inputs, outputs = ([t.name for t in tensors] for tensors in (graph.inputs, graph.outputs))
        report.interface.CopyFrom(_interface(inputs, outputs, source))
        reports, product = run_passes(graph, passes, progress)
        report.passes.extend(reports)
        graph.store()
        warnings: list[str] = []
        if product:
            if any(graph.main.with_op(*VARIABLE_OPS)):
                warnings.append("The program uses variables, which its runtime has to set first.")
        elif one_graph:
            assert isinstance(result, MetaGraphModel)
            result = to_frozen_graph(result, graph, setup, warnings)
        elif isinstance(result, MetaGraphModel) and serving:
            result = to_served_model(result, graph, setup, warnings)
        elif isinstance(result, MetaGraphModel) and result.graph_def != model.graph_def:
            # The fingerprint is of the old graph. Loaders do without one.
            files = {k: v for k, v in result.other_files.items() if k != "fingerprint.pb"}
            result = replace(result, other_files=files)
        report.warnings.extend(warnings)
    return LoweredModel(product, result) if isinstance(product, Program) else result


def is_for_serving(model: Model, passes: Sequence[Pass]) -> bool:
    return isinstance(model, MetaGraphModel) and any(step.ends_training for step in passes)


def settle(
    model: Model, passes: list[Pass], options: RewriteOptions
) -> tuple[Model, list[Pass], RewriteOptions]:
    """Fill in what a request leaves open when it turns a MetaGraph into something to serve."""
    if not isinstance(model, MetaGraphModel):
        return model, passes, options
    if options.form and not any(step.name == "freeze" for step in passes):
        last = len(passes) - any(step.ends_pipeline for step in passes)
        passes = [*passes[:last], *parse_pipeline("freeze guard_fusions"), *passes[last:]]
    has_default = any(signature.key == "serving_default" for signature in model.signatures)
    if options.form and has_default and not model.chosen_signatures:
        model = replace(model, chosen_signatures=("serving_default",))
    passes = [step.with_aliases(model.input_aliases) for step in passes]
    if is_for_serving(model, passes) and not options.outputs and not model.signatures:
        # What nothing consumes would take in the saver and the training step.
        with _open_graph(model) as graph:
            guessed = RewriteOptions(outputs=[tensor.name for tensor in likely_outputs(graph)])
        guessed.MergeFrom(options)
        options = guessed
    return model, passes, options


def describe(model: Model, size: int) -> Inspection:
    if isinstance(model, HloModel):
        return inspect_module(_open_module(model), model.description, size)
    with _open_graph(model) as graph:
        inspection = inspect_graph(graph, model.description, size, declared=bool(model.signatures))
    inspection.signatures.extend(signature.key for signature in model.signatures)
    return inspection


def compare(before: Model, after: Model | LoweredModel, sizes: tuple[int, int]) -> Diff:
    if isinstance(after, LoweredModel):
        after = after.source
    if isinstance(before, HloModel) and isinstance(after, HloModel):
        return diff_modules(Module(before.module), Module(after.module), sizes)
    assert isinstance(before, GraphModel) and isinstance(after, GraphModel)
    return diff_graphs(before.graph_def, after.graph_def, sizes)


def _open_graph(
    model: GraphModel, inputs: Sequence[str] = (), outputs: Sequence[str] = ()
) -> Graph:
    with _naming_the_file(model):
        bodies = (function.node_def for function in model.graph_def.library.function)
        _check_size(len(model.graph_def.node) + sum(map(len, bodies)))
        graph = Graph(model.graph_def)
        for scope in graph.all_scopes():
            check_scope(scope)
        opening.declare_interface(graph, opening.signatures_for(model, inputs, outputs))
    return graph


def _open_module(
    model: HloModel, inputs: Sequence[str] = (), outputs: Sequence[str] = ()
) -> Module:
    with _naming_the_file(model):
        if inputs or outputs:
            raise InvalidInputError(
                ErrorReason.INVALID_OPTION,
                "An HLO module has its own parameters and root. Name no inputs or outputs.",
            )
        _check_size(sum(len(body.instructions) for body in model.module.computations))
        module = Module(model.module)
        check_module(module)
    return module


def _check_size(nodes: int) -> None:
    if nodes > limits.MAX_NODES:
        message = f"The model has {nodes:,} nodes, and the limit is {limits.MAX_NODES:,}."
        raise LimitError(ErrorReason.LIMIT_EXCEEDED, message)


@contextlib.contextmanager
def _naming_the_file(model: Model) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(ErrorReason.Value(error.reason), f"{model.name}: {error}") from None


def _interface(
    inputs: list[str], outputs: list[str], source: Interface.Source.ValueType
) -> Interface:
    return Interface(
        inputs=inputs[:MAX_LISTED],
        input_count=len(inputs),
        outputs=outputs[:MAX_LISTED],
        output_count=len(outputs),
        output_source=source,
    )
