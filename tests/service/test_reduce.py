import io
import re
import shlex

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from tests.support.control_flow import PLACES
from tests.support.graphs import normal, of_x, ops, parse, refused, run, weights
from tests.support.keras_models import keras
from tests.support.plugins import write_plugin
from tests.support.saved_models import save

# It takes relu(x * c) for relu(x) * c, which is wrong where c is negative.
PATTERN = 'op("Relu", op("Mul", "x", constant("c")))'
WRONG = "return build.op('Mul', build.op('Relu', match.x), build.constant(match.c))"


def blocks(x, count, seed=0):
    for number in range(count):
        with tf.name_scope(f"secret_{seed}_{number}"):
            x = tf.nn.relu(x * abs(normal(4, seed=number) / 8 + 1)) - tf.sin(x) * 0.1 + 0.01
    return x


def culprit(x):
    return tf.nn.relu(x * np.float32([0.8137, -0.7319, 1, 1]), name="secret_culprit")


def long_model(x, count=12):
    return blocks(culprit(blocks(x, count)) + x, count, seed=1)


def size(graph_def):
    return len(graph_def.node) + sum(len(f.node_def) for f in graph_def.library.function)


def test_a_wrong_rule_among_2000_nodes_comes_down_to_a_few(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = of_x(lambda x: long_model(x, 112))
    (tmp_path / "m.pb").write_bytes(before.SerializeToString())
    flags = ["-p", "mine inference", "--plugin", write_plugin(tmp_path, WRONG, PATTERN)]
    status, printed = cli("reduce", "m.pb", "-o", "small.pbtxt", *flags)
    assert status == 0, printed
    small = parse((tmp_path / "small.pbtxt").read_text())
    assert (size(before) > 2000, ops(small)) == (True, {"Mul": 1, "Relu": 1}), printed
    command = shlex.split(printed.partition("To see it again: graphwright")[2])
    status, printed = cli(*command)
    assert (status, "Pass at fault: mine" in printed) == (1, True)
    assert cli(*command, "--verify", "off")[0] == 0
    wrong = tf.compat.v1.GraphDef.FromString((tmp_path / "result.pb").read_bytes())
    feeds = dict(np.load(tmp_path / "small.npz"))
    assert not np.allclose(*(run(g, "secret_culprit:0", **feeds) for g in (small, wrong)))


@pytest.mark.parametrize("place", ["While", "Switch loop"])
def test_it_finds_the_nodes_inside_control_flow(tmp_path, place):
    before = of_x(PLACES[place](lambda x: long_model(x, 2)))
    found = graphwright.reduce(before, "mine", plugins=[write_plugin(tmp_path, WRONG, PATTERN)])
    assert (ops(parse(found.model)), found.nodes_after) == ({"Mul": 1, "Relu": 1}, 4)


def test_a_saved_model_is_reduced_and_nothing_of_its_own_is_left(tmp_path):
    def model(x, secret):
        return culprit(blocks(x @ secret, 3))

    original = save(tmp_path / "in", model, secret=weights(4, 4).numpy())
    plugins, path = [write_plugin(tmp_path, WRONG, PATTERN)], tmp_path / "small.pbtxt"
    found = graphwright.reduce(original, "mine", anonymize=True, plugins=plugins, output=path)
    assert b"secret" not in found.model + found.sample and not found.warnings
    assert sorted(node.name for node in parse(found.model).node) == [
        "const_0",
        "mul_2",
        "placeholder_1",
        "relu_3",
    ]
    assert not np.isin(run(parse(found.model), "const_0:0"), np.float32([0.8137, -0.7319, 1])).any()
    with pytest.raises(graphwright.ModelsDifferError, match="mine"):
        graphwright.rewrite(
            path, "mine", plugins=plugins, check=graphwright.Check(samples=[tmp_path / "small.npz"])
        )


def test_no_kind_of_value_outlasts_anonymizing(tmp_path):
    def model(x):
        text = tf.strings.format("secret {}", tf.constant(np.full(40, 0.8137, np.float32)))
        big = tf.constant([2**63 - 1, 48151623], tf.int64)
        return tf.strings.length(tf.strings.join([x, text, tf.as_string(big)]))

    pattern = 'op("StringJoin", "x", op("StringFormat", "a"), op("AsString", "b"))'
    plugins = [write_plugin(tmp_path, "return match.x", pattern)]
    check = graphwright.Check(samples=[{"x": np.array([b"secret", b"secret too"])}])
    before = of_x(model, (2,), tf.string)
    found = graphwright.reduce(before, "mine", anonymize=True, plugins=plugins, check=check)
    assert b"secret" not in found.model + (found.sample or b"") and not found.warnings
    constants = [f"{node.name}:0" for node in parse(found.model).node if node.op == "Const"]
    for value in run(parse(found.model), constants):
        assert not np.isin(value, value.dtype.type(0.8137 if value.size > 2 else 48151623)).any()


def breaking(folder, needs):
    """A plug-in that fails on a graph for which the expression holds."""
    body = f"""graph = match.root.scope.graph
        nodes = [node for scope in graph.all_scopes() for node in scope.nodes()]
        return 1 / (not ({needs})) and None"""
    return [write_plugin(folder, body, 'op("Sin", "x")')]


def test_nothing_but_structure_outlasts_anonymizing(tmp_path):
    @tf.function(autograph=False)
    def falcon(falcon_text):
        return {"falcon": tf.strings.regex_full_match(falcon_text, "falcon-[0-9]+")}

    def model(x):
        text = tf.strings.join([tf.as_string(x), "falcon"], separator="falcon")
        falcon(text)
        tf.strings.to_hash_bucket_strong(text, 10, key=[48151623, -48151623])
        tf.raw_ops.Bucketize(input=x, boundaries=[0.8137, 481.5, 4815.5])
        tf.raw_ops.RandomUniform(shape=[2], dtype=tf.float32, seed=48151623)
        tf.raw_ops.ImageSummary(
            tag="falcon", tensor=x[None, ..., None], bad_color=tf.make_tensor_proto([4815])
        )
        tf.raw_ops.ParseSingleExample(
            serialized=text[0, 0],
            dense_keys=["falcon"],
            dense_defaults=[[0.8137]],
            dense_shapes=[[1]],
            num_sparse=0,
            sparse_keys=[],
            sparse_types=[],
        )
        tf.einsum("falcon->nocfal", tf.reshape(x, [-1, 1, 1, 1, 2, 2]))
        tf.cast(x, tf.int32) + [481, 481, 3, 3]  # noqa: RUF005
        return tf.sin(tf.nn.leaky_relu(x, 0.8137), name="falcon")

    before = of_x(model)
    before.node.add(name="custom", op="FalconScore", input=["x"]).attr["falcon"].i = 4815
    attrs = next(node for node in before.node if node.op == "Placeholder").attr
    attrs["_falcon"].b, attrs["falcon"].f, attrs["shape"].shape.dim[1].name = True, 0.8137, "falcon"
    (tmp_path / "falcon.pb").write_bytes(before.SerializeToString())
    plugins = breaking(tmp_path, f"len(nodes) >= {size(before)}")
    pipeline = "mine insert_logging(message=falcon, op=Sin) fold_constants(exclude_node=falcon)"
    found = graphwright.reduce(
        tmp_path / "falcon.pb", pipeline, anonymize=True, plugins=plugins, seconds=0.001
    )
    small = parse(found.model)
    values = [tf.make_ndarray(n.attr["value"].tensor) for n in small.node if n.op == "Const"]
    told = f"{found.model.decode()} {values} {found.problem} {found.pipeline}".lower()
    assert not re.findall(r"falcon|0\.813[67]|\b481(?:5|51623)?\b", told)
    assert (size(small), [-1, 1, 1, 1, 2, 2] in [v.tolist() for v in values]) == (
        size(before),
        True,
    )
    with pytest.raises(graphwright.InternalError, match="ZeroDivisionError"):
        graphwright.rewrite(small, found.pipeline, plugins=plugins)


@pytest.mark.parametrize(
    ("model", "needs"),
    [
        (lambda x: tf.sin(x * 0.8137), "n.op == 'Const' and 0.8137 in n.attr('value').float_val"),
        (lambda x: tf.sin(tf.nn.leaky_relu(x, 0.8137)), "n.attr('alpha') == 0.8137"),
    ],
)
def test_a_problem_that_needs_a_secret_writes_nothing(tmp_path, model, needs):
    needs = needs.replace("0.8137", repr(float(np.float32(0.8137))))
    plugins, path = breaking(tmp_path, f"any({needs} for n in nodes)"), tmp_path / "small.pbtxt"
    with refused("INVALID_OPTION", "is replaced, so nothing was written.*anonymize"):
        graphwright.reduce(of_x(model), "mine", anonymize=True, plugins=plugins, output=path)
    assert not list(tmp_path.glob("small.*"))


def test_a_number_that_everybody_has_stays_if_the_problem_needs_it(tmp_path):
    plugins = [write_plugin(tmp_path, f"{WRONG} if match.c == -0.5 else None", PATTERN)]
    before = of_x(lambda x: tf.nn.relu(x * -0.5))
    found = graphwright.reduce(before, "mine", anonymize=True, plugins=plugins)
    assert b"-0.5\n" in found.model


def test_an_example_is_made_up_for_the_new_keys(tmp_path):
    def model(x):
        return tf.io.parse_example(x, {"falcon": tf.io.FixedLenFeature([4], tf.float32)})["falcon"]

    example = tf.train.Example()
    example.features.feature["falcon"].float_list.value.extend([1, 2, 3, 4])
    check = graphwright.Check(samples=[{"x": [example.SerializeToString()]}])
    body = "return match.x if match.x.node.op == 'ParseExampleV2' else None"
    plugins = [write_plugin(tmp_path, body, 'op("Sin", "x")')]
    before = of_x(lambda x: tf.sin(model(x)), (None,), tf.string)
    found = graphwright.reduce(before, "mine", anonymize=True, plugins=plugins, check=check)
    [rows] = np.load(io.BytesIO(found.sample)).values()
    assert (b"falcon" in found.model + rows.tobytes(), b"word0" in rows[0]) == (False, True)


@pytest.mark.very_slow
def test_it_finds_the_nodes_inside_a_keras_lstm(tmp_path):
    layers = keras.layers
    keras.Sequential([layers.Input((6, 8)), layers.LSTM(32)]).export(tmp_path / "in", verbose=False)
    pattern = 'op("Mul", op("Sigmoid", "x"), op("Tanh", "y"))'
    plugins = [write_plugin(tmp_path, "return match.y", pattern)]
    found = graphwright.reduce(tmp_path / "in", "mine", plugins=plugins)
    assert ops(parse(found.model)) == {"Mul": 1, "Sigmoid": 1, "Tanh": 1}


def test_a_function_that_the_problem_needs_is_anonymized_too(tmp_path):
    def secret_function(secret_argument):
        return culprit(secret_argument)

    body = f"{WRONG} if match.root.scope.name else None"
    before = of_x(tf.function(secret_function, autograph=False))
    found = graphwright.reduce(
        before, "mine", anonymize=True, plugins=[write_plugin(tmp_path, body, PATTERN)]
    )
    assert (b"secret" in found.model, b"function_0" in found.model) == (False, True)


@pytest.mark.parametrize(
    ("body", "words"), [("1 / 0", "ZeroDivisionError"), ("__import__('os').abort()", "crashes")]
)
def test_a_failure_or_a_crash_is_reduced(tmp_path, body, words):
    plugin = write_plugin(tmp_path, f"return {body} if match.c.min() < 0 else None", PATTERN)
    (tmp_path / "small.npz").touch()
    path = tmp_path / "small.pbtxt"
    found = graphwright.reduce(of_x(long_model), "mine", plugins=[plugin], output=path)
    assert (ops(parse(found.model)), words in found.problem) == ({"Mul": 1, "Relu": 1}, True)
    assert (found.sample, "small.npz is not from this run" in found.warnings[0]) == (None, True)


def test_nodes_that_lie_far_apart_are_brought_together(tmp_path):
    body = """node = match.x.node
        while node.inputs and node.op != "Tan": node = node.inputs[0].node
        return 1 / (node.op != "Tan") and None"""

    def model(x):
        x = tf.tan(x)
        for _ in range(30):
            x = tf.sin(x)
        return tf.atan(x)

    found = graphwright.reduce(
        of_x(model), "mine", plugins=[write_plugin(tmp_path, body, 'op("Atan", "x")')]
    )
    assert ops(parse(found.model)) == {"Tan": 1, "Atan": 1}


def test_a_pipeline_that_works_or_is_misspelt_is_refused(tmp_path):
    with refused("INVALID_OPTION", "nothing to reduce"):
        graphwright.reduce(of_x(tf.sin), "inference", output=tmp_path / "small.pbtxt")
    with refused("UNKNOWN_PASS", "prune"):
        graphwright.reduce(of_x(tf.sin), "prun")
    assert not list(tmp_path.iterdir())
