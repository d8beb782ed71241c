"""The fuzzer's graphs as SavedModels, whose results Python's loader runs as functions."""

import numpy as np
import pytest
import tensorflow as tf

from graphwright._files.model_files import gather
from graphwright._files.outputs import Outputs
from graphwright_rewriters import engine
from graphwright_rewriters.options import Options
from graphwright_rewriters.passes.inference import store_weights
from graphwright_rewriters.targets import Target
from tests.fuzz.cases import case_for
from tests.support.graphs import session_for, v1
from tests.support.saved_models import stored


def compare(seed, folder, verify="off"):
    """Gives how many weights were stored, or None for a case that is not to be served."""
    case = case_for(seed)
    # A function's stream of seeded draws is not a session's.
    if case.job or case.kinds & {"damage", "seeded draws"} or {"train", "init"} & set(case.outputs):
        return None
    steps = [step for step in case.steps if step.feeds["x:0"].size]
    with session_for(v1.GraphDef.FromString(case.content)) as session:
        session.run(["init"] * bool(case.checkpoint))
        _save(session, case, folder / "in")
        try:
            expected = [session.run(step.fetches, step.feeds) for step in steps]
        except tf.errors.OpError:
            return None
    target = Target.named(case.target or "portable")
    options = Options(pipeline=("serving", "inference")[seed % 2], verify=verify, target=target)
    result, _ = engine.rewrite(gather(folder / "in", None), options)
    Outputs([]).write_model(folder / "out", result, {})
    model = tf.saved_model.load(folder / "out")
    for step, wanted in zip(steps, expected, strict=True):
        inputs = {name[:-2]: tf.constant(value) for name, value in step.feeds.items()}
        answer = model.signatures["serving_default"](**inputs)
        for name, old in zip(case.outputs, wanted, strict=True):
            finite = np.isfinite(old)
            scale = np.max(np.abs(old), initial=1, where=finite)
            np.testing.assert_allclose(
                answer[name].numpy()[finite], old[finite], 1e-3, 1e-3 * scale
            )
    return len(stored(folder / "out")) if (folder / "out/variables").exists() else 0


def _save(session, case, folder):
    def tensors(names):
        return {name: session.graph.get_tensor_by_name(f"{name}:0") for name in names}

    signature = v1.saved_model.predict_signature_def(
        tensors(["x", "training"]), tensors(case.outputs)
    )
    variables = {name: _variable(tensor) for name, tensor in tensors(case.checkpoint).items()}
    builder = v1.saved_model.Builder(str(folder))
    saver = v1.train.Saver(variables, allow_empty=True)
    builder.add_meta_graph_and_variables(
        session, ["serve"], {"serving_default": signature}, saver=saver
    )
    builder.save()


def _variable(tensor):
    """A saver takes a reference, or a read of a resource."""
    if tensor.dtype != tf.resource:
        return tensor
    return tf.raw_ops.ReadVariableOp(resource=tensor, dtype=tensor.op.get_attr("dtype"))


@pytest.mark.slow
def test_random_graphs_keep_their_answers_with_their_weights_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(store_weights, "_MAX_CONSTANT_BYTES", 40)
    counts = [compare(seed, tmp_path / str(seed)) for seed in range(45)]
    assert sum(map(bool, counts)) >= 10
