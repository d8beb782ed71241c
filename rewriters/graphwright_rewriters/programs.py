"""What the engine does differently for a graph and for an HLO module."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from graphwright_protos.errors import InvalidInputError, LimitError
from graphwright_protos.v1.report_pb2 import Diff, Inspection, Interface, Report
from graphwright_protos.v1.rewriter_pb2 import ErrorReason, RewriteOptions
from graphwright_rewriters.analysis.flags import live_flags
from graphwright_rewriters.analysis.rejection import rejection
from graphwright_rewriters.corert.program import Program
from graphwright_rewriters.diff.graphs import diff_graphs
from graphwright_rewriters.diff.inspection import inspect_graph
from graphwright_rewriters.diff.modules import diff_modules, inspect_module
from graphwright_rewriters.formats import GraphModel, HloModel, Model, keys, opening
from graphwright_rewriters.formats.completeness import absent_files, require_values
from graphwright_rewriters.formats.metagraph import MetaGraphModel
from graphwright_rewriters.formats.mlir import LoweredModel
from graphwright_rewriters.formats.serving import to_frozen_graph, to_served_model
from graphwright_rewriters.graph import Graph, Node
from graphwright_rewriters.graph.check import check_scope
from graphwright_rewriters.graph.tensors import VARIABLE_OPS
from graphwright_rewriters.hlo import Module
from graphwright_rewriters.hlo.check import check_module
from graphwright_rewriters.passes.base import GraphPass, HloPass
from graphwright_rewriters.passes.inference.pin_inputs import PinInputs
from graphwright_rewriters.pipeline import Step, passes_in, run_passes
from graphwright_rewriters.pipeline.parse import spell_setting
from graphwright_rewriters.support import limits
from graphwright_rewriters.support.limits import MAX_LISTED


def default_pipeline(model: Model) -> str:
    return "prepare_cpu_parallelism" if isinstance(model, HloModel) else "training"


def check(model: Model, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> None:
    """Raise unless the model is well formed, and has these inputs and outputs."""
    if isinstance(model, HloModel):
        _open_module(model, inputs, outputs)
    else:
        with open_graph(model, inputs, outputs):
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
    steps: Sequence[Step],
    options: RewriteOptions,
    report: Report,
    progress: Callable[[str], None] = lambda stage: None,
    max_runs: int | None = None,
) -> Model | LoweredModel:
    """Run passes over a copy of the model, and add what they did to the report.

    With `max_runs` it stops early, to give the model as it stood after that many runs of passes.
    """
    for step in passes_in(steps):
        if not isinstance(step, HloPass if isinstance(model, HloModel) else GraphPass):
            raise InvalidInputError(
                ErrorReason.INVALID_PIPELINE,
                f"The pass {step.name} does not work on {model.name} ({model.description}). "
                f"The default pipeline for it is {default_pipeline(model)}.",
            )

    def run(program: Graph | Module) -> object:
        reports, product = run_passes(program, steps, progress, max_runs)
        report.passes.extend(reports)
        return product

    if isinstance(model, HloModel):
        module = _open_module(model.copy(), options.inputs, options.outputs)
        names = [parameter.name for parameter in module.entry.parameters]
        report.interface.CopyFrom(_interface(names, [module.entry.root.name]))
        run(module)
        edited = module.store()
        if edited == model.module:
            return model
        if model.has_buffer_assignment:
            report.warnings.append("The buffer assignment was for the old module, and is dropped.")
        return model.with_module(edited)
    result, serving = model.copy(), is_for_serving(model, steps)
    one_graph = serving and bool(options.form)
    warnings: list[str] = []
    with open_graph(result, options.inputs, options.outputs) as graph:
        setup: list[Node] = []
        if isinstance(result, MetaGraphModel) and serving:
            restored, setup = opening.prepare_to_serve(graph, result, as_one_graph=one_graph)
        elif isinstance(result, MetaGraphModel):
            opening.keep_references(graph, result)
            warnings += absent_files(result, graph)
        inputs = list(graph.inputs)
        product = run(graph)
        graph.store()
        if isinstance(result, MetaGraphModel) and serving and max_runs is None:
            require_values(result, graph, restored, setup)
        if any(step.name == "resolve_branches" for step in passes_in(steps)):
            warnings += _advice_on_flags(result, graph)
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
        is_renamed = isinstance(model, MetaGraphModel) and model.requested_keys and one_graph
        inputs = graph.inputs if is_renamed else inputs
        report.interface.CopyFrom(
            _interface(*([t.name for t in ts] for ts in (inputs, graph.outputs)))
        )
        report.warnings.extend(warnings)
    return LoweredModel(product, result) if isinstance(product, Program) else result


@contextlib.contextmanager
def blaming_malformed_nodes(model: Model) -> Iterator[None]:
    """Passes let a malformed node through where they can. If one trips, the model is at fault."""
    try:
        yield
    except (InvalidInputError, LimitError, MemoryError):
        raise
    except Exception:
        if not isinstance(model, GraphModel):
            raise
        with Graph(model.graph_def) as graph:
            if not (reason := rejection(graph)):
                raise
        raise InvalidInputError(
            ErrorReason.INVALID_NODE,
            f"{model.name}: TensorFlow does not accept this graph: {reason}. Correct that node, or "
            "export the model again.",
        ) from None


def is_for_serving(model: Model, steps: Sequence[Step]) -> bool:
    return isinstance(model, MetaGraphModel) and any(s.ends_training for s in passes_in(steps))


def _advice_on_flags(model: GraphModel, graph: Graph) -> list[str]:
    aliases = model.input_aliases if isinstance(model, MetaGraphModel) else {}
    by_tensor = {tensor: key for key, tensors in aliases.items() for tensor in tensors}
    flags = list({by_tensor.get(flag.name, flag.name): None for flag in live_flags(graph)})[
        :MAX_LISTED
    ]
    if not flags:
        return []
    settings = ", ".join(spell_setting(PinInputs, name, "false") for name in flags)
    return [
        f"Both sides of some branches stay, since callers can feed {', '.join(map(repr, flags))}. "
        f"If they only ever feed false, start the pipeline with: pin_inputs({settings})"
    ]


def describe(model: Model, size: int) -> Inspection:
    if isinstance(model, HloModel):
        return inspect_module(_open_module(model), model.description, size)
    with open_graph(model) as graph:
        inspection = inspect_graph(graph, model.description, size, declared=bool(model.signatures))
    inspection.signatures.extend(signature.key for signature in model.signatures)
    if isinstance(model, MetaGraphModel):
        keys.label(model, inspection)
    return inspection


def compare(before: Model, after: Model | LoweredModel, sizes: tuple[int, int]) -> Diff:
    if isinstance(after, LoweredModel):
        after = after.source
    if isinstance(before, HloModel) and isinstance(after, HloModel):
        return diff_modules(Module(before.module), Module(after.module), sizes)
    assert isinstance(before, GraphModel) and isinstance(after, GraphModel)
    return diff_graphs(before.graph_def, after.graph_def, sizes)


def open_graph(model: GraphModel, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Graph:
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


def _interface(inputs: list[str], outputs: list[str]) -> Interface:
    return Interface(
        inputs=inputs[:MAX_LISTED],
        input_count=len(inputs),
        outputs=outputs[:MAX_LISTED],
        output_count=len(outputs),
    )
