import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import (
    EQUIVALENT,
    build,
    declined,
    nodes,
    of_x,
    ops,
    placeholder,
    rewrite,
    run,
    v1,
)
from tests.support.passes import changes
from tests.support.saved_models import assert_serves_alike, matrix, save, stored

X = matrix(3, 4) * 3


def chain(x):
    return tf.tanh(x * 2 + 1) * tf.sigmoid(x) - tf.exp(-x)


def compiled(graph_def):
    """The ops of each function that is marked for XLA."""
    functions = [f for f in graph_def.library.function if f.attr["_XlaMustCompile"].b]
    return [{node.op for node in function.node_def} for function in functions]


def by_default(graph_def, fetches, **feeds):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        return session.run(fetches, {f"{name}:0": value for name, value in feeds.items()})


def assert_close(before, after, fetch="y:0", **feeds):
    expected = run(before, fetch, **feeds)
    np.testing.assert_allclose(by_default(after, fetch, **feeds), expected, rtol=1e-5, atol=1e-6)


def test_a_saved_model_is_compiled_and_takes_any_batch(tmp_path):
    def model(x, w):
        hidden = tf.reshape(chain(x @ w), [tf.shape(x)[0], 2, -1])
        return tf.nn.softmax(tf.reduce_sum(hidden, 1))

    saved = save(tmp_path / "a", model, w=matrix(4, 1024))
    report = rewrite(
        saved, "inference compile_with_xla", output=tmp_path / "b", verify="auto"
    ).report
    assert report.verification.verdict == EQUIVALENT
    flag, shapes = report.passes[-1].notes
    assert "--xla_cpu_compilation_enabled=true" in flag and "each new shape" in shapes
    assert stored(tmp_path / "b") == [[4, 1024]]
    for rows in (1, 3):
        assert_serves_alike(saved, tmp_path / "b", x=X[:rows])


def test_fixed_shapes_compile_once():
    before = of_x(chain, (3, 4))
    result = rewrite(before, "compile_with_xla")
    assert not any("new shape" in note for note in result.report.passes[0].notes)
    assert {node.op for node in result.model.node} == {"Placeholder", "PartitionedCall", "Identity"}
    assert_close(before, result.model, x=X)


def test_ops_that_are_left_part_the_graph():
    before = of_x(lambda x: chain(chain(x) @ matrix(4, 4) + x))
    after = rewrite(before, "compile_with_xla(leave=MatMul)").model
    assert len(compiled(after)) == 2 and not any("MatMul" in part for part in compiled(after))
    assert_close(before, after, x=X)


def test_a_part_on_another_device_makes_no_cycle():
    def model(x):
        first = chain(x)
        with tf.device("/CPU:0"):
            middle = chain(first)
        return chain(middle) + first

    before = of_x(model)
    assert_close(before, rewrite(before, "compile_with_xla").model, x=X)


def test_an_output_needs_no_more_inputs_than_it_did():
    def make():
        first = tf.identity(chain(placeholder("a", (None, 4))), name="y")
        tf.identity(chain(first + placeholder("b", (None, 4))), name="z")

    before = build(make)
    after = rewrite(before, "compile_with_xla", outputs=["y", "z"]).model
    assert_close(before, after, a=X)
    assert_close(before, after, "z:0", a=X, b=-X)


@pytest.mark.parametrize(
    ("risky", "error"),
    [
        (lambda i: tf.gather(matrix(4, 4), i), "not in"),
        (lambda i: tf.cast(7 // (i - 9), tf.float32), "division by zero"),
    ],
)
def test_what_fails_in_tensorflow_still_fails(risky, error):
    before = of_x(lambda i: chain(risky(i)), (None,), tf.int32)
    after = rewrite(before, "compile_with_xla").model
    assert_close(before, after, x=[1, 3])
    with pytest.raises(tf.errors.InvalidArgumentError, match=error):
        by_default(after, "y:0", x=[9])


def test_a_sequence_that_outruns_its_positions_still_fails():
    def model(x):
        return chain(x + tf.gather(matrix(6), tf.range(tf.shape(x)[1])))

    after = rewrite(of_x(model, (None, None)), "compile_with_xla").model
    with pytest.raises(tf.errors.InvalidArgumentError, match="not in"):
        by_default(after, "y:0", x=matrix(2, 9))


@pytest.mark.parametrize(
    "awkward",
    [
        lambda x: tf.nn.max_pool2d(x, 2, 1, [[0, 0], [1, 1], [1, 1], [0, 0]]),
        lambda x: tf.raw_ops.ClipByValue(t=x, clip_value_min=1.0, clip_value_max=-1.0),
        lambda x: tf.cumsum(chain(tf.constant(matrix(4, 4)))) + tf.sort(x),
        lambda x: tf.sort(chain(tf.constant(matrix(4, 4)))) + x,
    ],
)
def test_awkward_ops_and_parts_with_no_arguments_keep_their_answers(awkward):
    before = of_x(lambda x: chain(awkward(chain(x))), (None, 4, 4, 4))
    assert_close(before, rewrite(before, "compile_with_xla").model, x=matrix(2, 4, 4, 4))


def test_shapes_that_follow_values_are_not_compiled():
    before = of_x(lambda x: tf.cos(tf.sin(tf.abs(tf.square(tf.boolean_mask(chain(x), x > 0))))))
    after = rewrite(before, "compile_with_xla").model
    assert not any({"Where", "Cos"} & part for part in compiled(after))
    assert_close(before, after, x=X)


def test_a_split_keeps_each_of_its_outputs():
    def model(x):
        left, right = tf.split(chain(x), 2, axis=1)
        return tf.math.cumprod(right) + tf.sort(left)

    before = of_x(model)
    assert_close(before, rewrite(before, "compile_with_xla").model, x=X)


def test_clustering_only_marks_the_nodes():
    before = of_x(chain)
    result = rewrite(before, "clone_constants compile_with_xla(clustering=true)")
    assert ops(result.model) == ops(before) and changes(result)["nodes compiled"] > 5
    assert nodes(result.model)["Tanh"].attr["_XlaCompile"].b
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(result.model, name="")
        options, ran = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
        answer = session.run("y:0", {"x:0": X}, options, ran)
    assert "_XlaRun" in {node.op for node in ran.partition_graphs[0].node}
    np.testing.assert_allclose(answer, run(before, "y:0", x=X), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: tf.tanh(x) + 1, "under 4 ops"),
        (tf.function(chain, autograph=False), "run `inference` first"),
        (tf.function(chain, autograph=False, jit_compile=True), "compiled already"),
        (lambda x: chain(tf.cast(x, tf.float16)), "only float32"),
        (lambda x: chain(tf.unique(x[0]).y), "follow the values"),
        (tf.math.cumprod, "Cumprod is not among"),
    ],
)
def test_a_model_that_is_left_gets_a_reason_and_needs_no_flag(model, reason):
    result = rewrite(of_x(model), "compile_with_xla")
    assert any(reason in given for given in declined(result).values())
    assert not changes(result) and not result.report.passes[0].notes


@pytest.mark.may_not_fire
def test_the_command_names_the_servers_flag(cli, tmp_path):
    (tmp_path / "g.pb").write_bytes(of_x(chain).SerializeToString())
    flags = "-p", "compile_with_xla", "-o", tmp_path / "out.pb", "--verify", "off"
    assert "--xla_cpu_compilation_enabled=true" in cli("rewrite", tmp_path / "g.pb", *flags)[1]
