import numpy as np
import pytest
import tensorflow as tf

from graphwright_protos.v1.report_pb2 import Interface
from tests.support.graphs import (
    assert_same_answers,
    build,
    declined,
    nodes,
    parse,
    placeholder,
    refused,
    rewrite,
    run,
    session_for,
    sketch,
    switch_merge_control_flow,
    v1,
)


def test_it_keeps_what_data_and_control_edges_need():
    before = sketch(a="A", b="B", c="C a ^b", unused="D c")
    assert rewrite(before, "prune", outputs=["c"]).model == sketch(a="A", b="B", c="C a ^b")


@pytest.mark.may_not_fire
def test_without_outputs_it_takes_the_unconsumed_nodes_and_says_so():
    interface = rewrite(sketch(a="Placeholder", b="B a", c="NoOp ^a"), "prune").report.interface
    assert (interface.inputs, interface.outputs) == (["a"], ["b", "c"])
    assert interface.output_source == Interface.SOURCE_UNCONSUMED


@pytest.mark.may_not_fire
def test_unknown_names_are_refused_with_the_nearest():
    graph_def = sketch(image="Placeholder", logits="Neg image")
    with refused("UNKNOWN_OUTPUT", "Did you mean 'logits'"):
        rewrite(graph_def, "prune", outputs=["logit"])
    with refused("UNKNOWN_OUTPUT", "1 outputs"):
        rewrite(graph_def, "prune", outputs=["logits:1"])
    with refused("UNKNOWN_INPUT", "Did you mean 'image'"):
        rewrite(graph_def, "prune", inputs=["images:0"])


def test_it_cuts_at_a_named_input():
    before = build(lambda: tf.negative(tf.cast(placeholder(), tf.int64, name="mid"), name="y"))
    after = rewrite(before, "prune", inputs=["mid:0"], outputs=["y"]).model
    assert {name: node.op for name, node in nodes(after).items()} == {
        "mid": "Placeholder",
        "y": "Neg",
    }
    assert_same_answers(before, after, "y:0", mid=[1, 2])


def test_it_cuts_at_several_ports_of_one_node():
    def model():
        values, indices = tf.math.top_k(placeholder(), name="top")
        tf.multiply(values, tf.cast(indices, tf.float32), name="y")

    after = rewrite(build(model), "prune", inputs=["top:0", "top:1"]).model
    assert "x" not in nodes(after)
    with session_for(after) as session:
        assert session.run("y:0", {"top:0": [2.0], "top:1": [3]}) == 6

    result = rewrite(build(model), "prune", inputs=["top:1"])
    assert result.report.diff.identical
    assert "has to run" in declined(result)["top"]


def test_it_cuts_after_an_unknown_op_by_the_type_that_its_reader_takes():
    before = build(lambda: tf.negative(placeholder(), name="y"))
    nodes(before)["x"].op = "Odd"
    assert run(rewrite(before, "prune", inputs=["x"]).model, "y:0", x=3) == -3


@pytest.mark.may_not_fire
def test_inputs_with_defaults_keep_them():
    def model():
        scale = v1.placeholder_with_default(2.0, (), name="scale")
        tf.multiply(scale, tf.constant(3.0, name="c"), name="y")

    after = rewrite(build(model), "prune", inputs=["scale", "c"]).model
    assert (run(after, "y:0"), run(after, "y:0", scale=5, c=7)) == (6, 35)


def test_it_does_not_cut_at_a_variable_that_is_written_or_inside_a_loop():
    def model():
        v1.assign(v1.Variable(1.0, name="v", use_resource=False), 2.0, name="write")
        with switch_merge_control_flow():
            v1.while_loop(lambda i: i < 3, lambda i: tf.add(i, 1, name="step"), [0])

    result = rewrite(build(model), "prune", inputs=["v", "while/step"])
    assert "writes to it" in declined(result)["v"]
    assert "inside a loop" in declined(result)["while/step"]


def test_a_loop_survives_whole():
    def model():
        with switch_merge_control_flow():
            x = placeholder(shape=())
            tf.identity(
                v1.while_loop(lambda a, b: a < 9, lambda a, b: (a * 2, b + 1), [x, x])[0], "y"
            )

    before = build(model)
    after = rewrite(before, "prune", outputs=["y"]).model
    assert len(after.node) < len(before.node)
    assert_same_answers(before, after, "y:0", x=1.0)


def test_colocation_with_a_removed_node_is_dropped():
    def model():
        with v1.colocate_with(tf.constant(0.0, name="gone")):
            tf.constant(1.0, name="y")

    assert run(rewrite(build(model), "prune", outputs=["y"]).model, "y:0") == 1


def test_a_function_keeps_its_effects_and_loses_dead_code():
    def model():
        counter = tf.Variable(0.0, name="counter")

        @tf.function(autograph=False)
        def step(x):
            tf.sqrt(x, name="dead")
            tf.random.uniform([], name="draw")
            counter.assign_add(1.0)
            return -x

        with tf.control_dependencies([step(placeholder())]):
            tf.identity(counter.read_value(), name="y")

    after = rewrite(build(model), "prune", outputs=["y", "counter/Assign"]).model
    body = nodes(after.library.function[0])
    assert "dead" not in body
    assert "draw/RandomUniform" in body
    with session_for(after) as session:
        session.run("counter/Assign")
        assert session.run("y:0", {"x:0": np.ones(2)}) == 1


def test_only_unreachable_functions_are_dropped():
    functions = {
        "direct": 'node_def { name: "n" op: "nested" } control_ret { key: "n" value: "n" }',
        "nested": "",
        "in_list": "",
        "in_attr_of_func": "",
        "gradient": "",
        "unused": 'node_def { name: "n" op: "unused_too" }',
        "unused_too": "",
    }
    library = " ".join(
        f'function {{ signature {{ name: "{name}" }} {body} }}' for name, body in functions.items()
    )
    before = parse(f"""
        node {{ name: "a" op: "direct" }}
        node {{ name: "b" op: "Odd" attr {{ key: "branches" value {{ list {{ func {{
            name: "in_list" attr {{ key: "f" value {{ func {{ name: "in_attr_of_func" }} }} }}
        }} }} }} }} }}
        library {{ {library}
            gradient {{ function_name: "direct" gradient_func: "gradient" }}
            gradient {{ function_name: "unused" gradient_func: "gradient" }} }}""")
    after = rewrite(before, "prune").model.library
    assert [function.signature.name for function in after.function] == list(functions)[:5]
    assert [entry.function_name for entry in after.gradient] == ["direct"]


def test_a_cut_at_several_ports_is_made_once():
    def make():
        first, second = tf.unstack(placeholder("x", (2, 3)), name="parts")
        tf.add(first, second, name="y")

    runs = rewrite(build(make), "prune prune", inputs="parts:0,parts:1").report.passes
    assert [bool(run.changes) for run in runs] == [True, False]


def test_it_does_not_cut_where_the_model_keeps_a_reader_of_another_port(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        features, labels = tf.unstack(tf.constant([[1.0], [2.0]]), name="batch")
        v1.add_to_collection("losses", tf.square(labels))
        v1.saved_model.simple_save(session, str(tmp_path / "in"), {"x": features}, {"y": -features})
    result = rewrite(tmp_path / "in", "prune", verify="require")
    assert "has to run even when fed" in declined(result)["batch"]
