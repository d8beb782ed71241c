"""Inputs that are more than a dense tensor of known rank are made up with no flags."""

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check
from tests.support.graphs import (
    DIFFERENT,
    EQUIVALENT,
    NOT_VERIFIED,
    build,
    of_x,
    placeholder,
    rewrite,
    v1,
    weights,
)
from tests.support.hlo_programs import from_text

RAGGED_IDS = tf.RaggedTensorSpec([None, None], tf.int32)
RAGGED_FLOATS = tf.RaggedTensorSpec([None, None], tf.float32)
SPARSE_IDS = tf.SparseTensorSpec([None, None], tf.int64)


def embedded(ids):
    return tf.gather(weights(50, 4), ids)


SIGNATURES = {
    "ragged": ([RAGGED_IDS], lambda ids: tf.reduce_sum(embedded(ids), 1)),
    "ragged, padded": ([RAGGED_FLOATS], lambda x: x.to_tensor()),
    "ragged, twice": (
        [tf.RaggedTensorSpec([None, None, None], tf.float32)],
        lambda x: tf.reduce_sum(x, [1, 2]),
    ),
    "ragged, inner rows alone": (
        [tf.RaggedTensorSpec([None, None, None], tf.float32)],
        lambda x: tf.reduce_max(x, 2).flat_values,
    ),
    "ragged, with weights and a dense input": (
        [RAGGED_IDS, RAGGED_FLOATS, tf.TensorSpec([None, 4])],
        lambda ids, shares, x: tf.reduce_sum(embedded(ids) * tf.expand_dims(shares, 2), 1) + x,
    ),
    "ragged strings": (
        [tf.RaggedTensorSpec([3, None], tf.string)],
        lambda words: tf.cast(tf.strings.length(tf.strings.reduce_join(words, 1)), "float32"),
    ),
    "sparse, dense": ([tf.SparseTensorSpec([None, None, None])], tf.sparse.to_dense),
    "sparse product": (
        [tf.SparseTensorSpec([None, 37])],
        lambda x: tf.sparse.sparse_dense_matmul(x, weights(37, 2)),
    ),
    "sparse ids": (
        [SPARSE_IDS],
        lambda ids: tf.nn.safe_embedding_lookup_sparse(weights(50, 4), ids),
    ),
}


@pytest.mark.parametrize("kind", SIGNATURES)
def test_a_ragged_or_sparse_signature_is_verified(kind, tmp_path):
    specs, body = SIGNATURES[kind]
    for name, gain in (("right", 2.0), ("wrong", 2.1)):
        module = tf.Module()
        module.gain = tf.Variable(gain)
        serve = tf.function(lambda *x, m=module: body(*x) * m.gain, specs, autograph=False)
        tf.saved_model.save(module, tmp_path / name, serve)
    found = rewrite(tmp_path / "right", "inference", verify="require").report.verification
    assert (found.trials > 10, found.unmoved_outputs) == (True, [])
    assert graphwright.verify(tmp_path / "right", tmp_path / "wrong").verdict == DIFFERENT


def image(resize):
    return lambda: tf.nn.conv2d(resize(placeholder("x", None)), weights(3, 3, 5, 2), 1, "SAME")


def rows():
    return tf.data.Dataset.from_tensor_slices((weights(9, 4), tf.range(9))).batch(3)


def from_iterator(make_iterator):
    def body():
        x, labels = make_iterator(rows()).get_next()
        return tf.gather(x @ weights(4, 9), labels, batch_dims=1)

    return body


def from_queue():
    queue = tf.queue.FIFOQueue(8, tf.float32, [[4]])
    queue.enqueue(weights(4))
    return queue.dequeue_many(2) @ weights(4, 4)


def default_from_iterator():
    default = v1.data.make_one_shot_iterator(rows()).get_next()[0]
    return v1.placeholder_with_default(default, [None, 4], "x") @ weights(4, 4)


def super_resolution_loss():
    small, large = (placeholder(name, (None, None, None, 1)) for name in ("small", "large"))
    return tf.nn.depth_to_space(tf.nn.conv2d(small, weights(3, 3, 1, 9), 1, "SAME"), 3) - large


GRAPHS = {
    "label of another size": super_resolution_loss,
    "resized image": image(lambda x: tf.raw_ops.ResizeBilinear(images=x / 255, size=[8, 8])),
    "one image": image(lambda x: tf.raw_ops.ResizeArea(images=tf.expand_dims(x, 0), size=[8, 8])),
    "pooled image": image(lambda x: v1.nn.avg_pool(x, [1, 2, 2, 1], [1, 2, 2, 1], "SAME")),
    "one-shot iterator": from_iterator(v1.data.make_one_shot_iterator),
    "iterator with an initializer": from_iterator(v1.data.make_initializable_iterator),
    "queue": from_queue,
    "default from an iterator": default_from_iterator,
    "sparse placeholder": lambda: tf.sparse.reduce_sum(
        v1.sparse_placeholder("float32", name="x"), 1
    ),
    "ragged placeholder": lambda: v1.ragged.placeholder("float32", 2, [], "x").to_tensor(),
    "narrow domain": lambda: tf.acosh(tf.reduce_min(placeholder("x", [300]) * 0.95)),
}


@pytest.mark.parametrize("kind", GRAPHS)
@pytest.mark.parametrize("outputs", [["y"], []])
def test_a_graph_is_verified_with_no_flags(kind, outputs):
    right, wrong = (
        build(lambda gain=gain: tf.identity(GRAPHS[kind]() * gain, "y")) for gain in (2.0, 2.1)
    )
    result = rewrite(right, "inference", outputs=outputs, verify="require")
    assert not result.report.verification.unmoved_outputs
    assert graphwright.verify(right, wrong, outputs=outputs).verdict == DIFFERENT
    if "iterator" in kind:
        assert "IteratorGetNext" in {node.op for node in result.model.node}


def test_an_op_that_never_runs_outside_a_pipeline_still_stops_the_check():
    graph_def = of_x(lambda x: v1.py_func(np.sin, [x], tf.float32))
    assert graphwright.verify(graph_def, graph_def).verdict == NOT_VERIFIED


def module(body):
    return from_text(f"""HloModule m
sum {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }}
ENTRY e {{
  p = f32[40,40] parameter(0)
  one = f32[] constant(1)
  ones = f32[40,40] broadcast(one), dimensions={{}}
  {body}
  ROOT r = f32[] reduce(q, one), dimensions={{0,1}}, to_apply=sum
}}""")


@pytest.mark.parametrize(
    "body",
    [
        "d = f32[40,40] subtract(p, ones)  s = f32[40,40] subtract(ones, d)\n"
        "m = f32[40,40] multiply(d, s)  q = f32[40,40] sqrt(m)",
        "q = f32[40,40] cholesky(p), lower=true",
    ],
)
def test_a_module_that_gives_only_nan_gets_milder_inputs(body):
    assert graphwright.verify(module(body), module(body)).verdict == EQUIVALENT
    wrong = module(body.replace("q =", "w =") + " q = f32[40,40] add(w, w)")
    assert graphwright.verify(module(body), wrong).verdict == DIFFERENT


@pytest.mark.very_slow
def test_a_module_that_runs_out_of_memory_is_not_verified():
    small = module("q = f32[40,40] negate(p)")
    greedy = module(
        "wide = f32[20000,20000] iota(), iota_dimension=0\n"
        "whole = f32[20000,20000] cholesky(wide)\n"
        "q = f32[40,40] slice(whole), slice={[0:40], [0:40]}"
    )
    found = graphwright.verify(small, greedy, check=Check(max_memory_bytes=1 << 30))
    assert (found.verdict, found.interrupted) == (NOT_VERIFIED, True), found.reason


def test_the_tokens_of_a_prompt_are_varied_though_they_end_a_loop():
    def generator(table):
        def step(i, scores):
            return i + 1, scores * 2

        def generate(ids):
            start = [0, tf.gather(table, ids)]
            return tf.while_loop(lambda i, x: (i < 3) & (x[0, 0] < 1e3), step, start)[1]

        return of_x(generate, (1, 4), tf.int32)

    table, check = np.arange(50, dtype=np.float32), Check(samples={"x": np.full((1, 4), 20, "i")})
    wrong = np.where(table == 20, table, table + 1)
    assert graphwright.verify(generator(table), generator(wrong), check=check).verdict == DIFFERENT


@pytest.mark.parametrize(("least", "most"), [(10, 2**31 - 1), (1, 1)])
def test_a_mask_is_tried_with_ones_and_with_extreme_values(least, most):
    def model(jump):
        def make():
            mask = v1.placeholder(tf.int32, (2, 4), "mask")
            tf.identity(mask + jump * tf.cast((mask >= least) & (mask <= most), tf.int32), "y")

        return build(make)

    assert graphwright.verify(model(0), model(1), outputs=["y"]).verdict == DIFFERENT
