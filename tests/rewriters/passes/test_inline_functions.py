import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tests.support.graphs import (
    assert_same_answers,
    build,
    declined,
    nodes,
    of_x,
    parse,
    placeholder,
    rewrite,
    run,
    switch_merge_control_flow,
    v1,
    with_serving,
)
from tests.support.saved_models import assert_serves_alike, matrix, save, stored

CLEAN = "inline_functions remove_identities prune"
X = np.array([[-1, 0, 1, 2]], np.float32)


def traced(function, **options):
    return tf.function(function, autograph=False, **options)


def library(bodies, attr=""):
    """`y = f0(x)`, where each function's body is given as text and ends in a node `r`."""
    functions = "".join(
        f"""function {{
          signature {{ name: 'f{i}' input_arg {{ name: 'a' type: DT_FLOAT }}
                       output_arg {{ name: 'o' type: DT_FLOAT }} }}
          {body} ret {{ key: 'o' value: 'r:o:0' }} {attr} }}"""
        for i, body in reversed(list(enumerate(bodies)))
    )
    graph_def = build(placeholder)
    graph_def.MergeFrom(
        parse(f"node {{ name: 'y' op: 'f0' input: 'x' }} library {{ {functions} }}")
    )
    last = graph_def.library.function[0]
    if last.node_def[-1].op == "Neg":
        last.ret["o"] = "r:y:0"
    return graph_def


def calling(op, name="r", source="a"):
    return f"node_def {{ name: '{name}' op: '{op}' input: '{source}' }}"


NEG = "node_def { name: 'r' op: 'Neg' input: 'a' attr { key: 'T' value { type: DT_FLOAT } } }"


def test_nested_calls_become_their_arithmetic():
    inner = traced(lambda v: tf.tanh(v, name="squash"))
    before = of_x(traced(lambda v: inner(v) + inner(-v)))
    after = with_serving(before, CLEAN, verify="require").model
    assert not after.library.function
    assert sorted(n.op for n in after.node) == [
        "AddV2",
        "Identity",
        "Neg",
        "Placeholder",
        "Tanh",
        "Tanh",
    ]
    assert "PartitionedCall/PartitionedCall/squash" in nodes(after)


def test_a_requested_call_keeps_its_name_and_ports():
    before = build(lambda: traced(lambda v: (-v, v * 2))(placeholder()))
    after = with_serving(before, CLEAN, outputs=["PartitionedCall:1"], verify="require").model
    assert nodes(after)["PartitionedCall"].op == "IdentityN"
    np.testing.assert_equal(run(after, "PartitionedCall:1", x=[1, 2]), [2, 4])


def test_writes_still_run_and_in_order():
    def model():
        total = v1.Variable(0.0, name="total", use_resource=True)

        def bump(v):
            total.assign_add(1.0)
            return v

        x = placeholder()
        with tf.control_dependencies([total.assign(10.0)]):
            x = traced(bump)(x)
        with tf.control_dependencies([x]):
            tf.identity(total.read_value(), name="y")

    after = with_serving(build(model), CLEAN, outputs=["y"], verify="require").model
    assert not after.library.function
    assert run(after, "y:0", x=[0, 0]) == 11


def test_a_constant_result_stays_in_its_branch_and_loop():
    seven = traced(lambda _: tf.constant(7.0))

    def model(x):
        def body(step, value):
            return step + 1, value + tf.cond(step > 0, lambda: seven(x), lambda: 1.0)

        return v1.while_loop(lambda step, _: step < 3, body, [0, 0.0])[1]

    with switch_merge_control_flow():
        before = of_x(model)
    after = rewrite(before, CLEAN).model
    assert not after.library.function
    assert run(after, "y:0", x=X) == 15


def test_calls_in_loop_bodies_are_inlined():
    step = traced(lambda v: tf.tanh(v))
    before = of_x(
        lambda x: tf.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, step(v)), [0, x])[1]
    )
    after = with_serving(before, CLEAN, verify="require").model
    assert len(after.library.function) == 2


def test_each_copy_of_a_loop_gets_its_own_frame():
    def count_up(v):
        return v1.while_loop(lambda n: tf.reduce_sum(n) < 9, lambda n: n + 1, [v])

    with switch_merge_control_flow():
        loop = build(lambda: tf.identity(count_up(placeholder("a")), name="r"))
    before = library([NEG])
    [function] = before.library.function
    del function.node_def[:]
    function.node_def.extend(loop.node[1:])
    for node in function.node_def:
        for slot, reference in enumerate(node.input):
            name, _, port = reference.partition(":")
            if name != "a" and not name.startswith("^"):
                op = op_def_registry.get(nodes(loop)[name].op)
                node.input[slot] = f"{name}:{op.output_arg[int(port or 0)].name}:0"
    function.ret["o"] = "r:output:0"
    before.node.add(name="z", op="f0", input=["y"])
    after = rewrite(before, CLEAN).model
    assert len({n.attr["frame_name"].s for n in after.node if n.op == "Enter"}) == 2
    np.testing.assert_equal(run(after, "z:0", x=[0, 1]), [4, 5])


def test_copies_take_the_calls_device_and_rename_colocation():
    colocated = NEG.replace(
        "attr {", "attr { key: '_class' value { list { s: 'loc:@n' } } } attr {"
    )
    before = library([NEG.replace("'r'", "'n'") + colocated.replace("'a'", "'n:y:0'")])
    nodes(before)["y"].device = "/device:CPU:0"
    copy = nodes(rewrite(before, "inline_functions").model)["y/r"]
    assert (copy.device, copy.attr["_class"].list.s) == ("/device:CPU:0", [b"loc:@y/n"])


def test_calls_may_nest_deeper_than_the_stack():
    before = library([*(calling(f"f{i + 1}") for i in range(1100)), NEG])
    assert [n.op for n in rewrite(before, CLEAN).model.node] == ["Placeholder", "Identity", "Neg"]


DOUBLING = [calling(f"f{i}", "n") + calling(f"f{i}", "r", "n:o:0") for i in range(1, 40)]


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        (library([calling("f0")]), "recursion"),
        (library([calling("Mystery")]), "unknown op"),
        (library([NEG], "attr { key: '_noinline' value { b: true } }"), "_noinline"),
        (library([NEG], "attr { key: '_XlaMustCompile' value { b: true } }"), "XLA"),
        (library([*DOUBLING, NEG]), "grow"),
    ],
    ids=["recursion", "unknown op", "noinline", "XLA", "growth"],
)
def test_it_declines(before, reason):
    result = rewrite(before, "inline_functions")
    assert reason in declined(result)["y"]
    assert result.model == before


def test_it_declines_templates_and_calls_that_do_not_fit():
    template, surplus = library([NEG]), library([NEG])
    template.library.function[0].signature.attr.add(name="T", type="type")
    nodes(surplus)["y"].input.append("x")
    assert "fill in" in declined(rewrite(template, "inline_functions"))["y"]
    assert "signature" in declined(rewrite(surplus, "inline_functions"))["y"]


def test_a_call_stays_in_a_function_whose_seeded_draw_two_calls_share():
    def model(x):
        variable = v1.Variable(2.0, use_resource=True)
        v1.variables_initializer([variable], name="init")
        inner = traced(lambda value: value * variable)
        noisy = traced(lambda value: inner(value + tf.random.normal([4], seed=1)))
        return noisy(noisy(x))

    def with_default_settings(graph_def):
        with tf.Graph().as_default(), v1.Session() as session:
            tf.import_graph_def(graph_def, name="")
            session.run("init")
            return session.run("y:0", {"x:0": X})

    before = of_x(model)
    result = rewrite(before, CLEAN, outputs=["y", "init"], verify="off")
    assert "its caller draws from a seed, and is called more than once" in declined(result).values()
    np.testing.assert_allclose(with_default_settings(result.model), with_default_settings(before))


@pytest.mark.parametrize("mark", ["api_implements", "_implements"])
def test_a_function_that_a_converter_knows_is_inlined_only_for_serving(mark):
    before = of_x(lambda x: tf.function(lambda v: tf.sin(v) * 2, autograph=False)(x))
    before.library.function[0].attr[mark].s = b"lstm_1"
    kept = rewrite(before, "inference", outputs=["y"], verify="require")
    assert list(declined(kept).values()) == ["a converter looks for its function's mark"]
    assert kept.model.library.function[0].attr[mark].s == b"lstm_1"
    inlined = rewrite(before, "serving", outputs=["y"]).model
    assert not inlined.library.function
    assert_same_answers(before, inlined, "y:0", x=[[1, 2, 3, 4]])


@pytest.mark.parametrize(("calls", "is_inlined"), [(2, True), (12, False)])
def test_a_served_model_gets_no_more_copies_than_its_loader_is_spared(tmp_path, calls, is_inlined):
    def repeated(x, w):
        @tf.function(autograph=False)
        def block(y):
            for _ in range(15):
                y = tf.tanh(y @ w) + y
            return y

        for _ in range(calls):
            x = block(x)
        return x

    original = save(tmp_path / "in", repeated, (None, 64), w=matrix(64, 64))
    result = rewrite(original, "serving", output=tmp_path / "out", verify="require")
    assert any("start later" in reason for reason in declined(result).values()) != is_inlined
    assert result.report.diff.after.nodes < 1.1 * result.report.diff.before.nodes
    assert stored(tmp_path / "out") == [[64, 64]]
    assert_serves_alike(original, tmp_path / "out", x=matrix(3, 64) / 99)
