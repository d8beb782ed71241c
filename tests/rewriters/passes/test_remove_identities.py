import pytest
import tensorflow as tf

from tests.support.graphs import (
    build,
    declined,
    nodes,
    of_x,
    placeholder,
    rewrite,
    run,
    sketch,
    switch_merge_control_flow,
    v1,
    with_serving,
)

PASS = "remove_identities prune"


def test_chains_and_waits_on_pure_nodes_go_and_the_output_stays():
    def model(x):
        weight = tf.identity(tf.stop_gradient(tf.constant(2.0)))
        with tf.control_dependencies([tf.group(weight, tf.exp(x), x)]):
            return tf.multiply(*tf.identity_n([tf.raw_ops.Snapshot(input=x), weight]))

    after = with_serving(of_x(model), PASS, verify="require").model
    edges = {node.name: node.input for node in after.node}
    assert edges == {"x": [], "Const": [], "Mul": ["x", "Const"], "y": ["Mul"]}


@pytest.mark.may_not_fire
def test_a_fed_identity_stays():
    before = of_x(lambda x: -tf.identity(x, name="fed"))
    after = rewrite(before, "remove_identities", inputs=["fed"]).model
    assert nodes(after)["Neg"].input == ["fed"]


@pytest.mark.parametrize("carrier", ["Identity", "IdentityN", "Const"])
def test_a_check_still_runs(carrier):
    def model(x):
        checked = tf.debugging.check_numerics(x, "not finite")
        if carrier == "IdentityN":
            return -tf.identity_n([x, checked])[0]
        with tf.control_dependencies([tf.group(checked)]):
            carried = tf.identity(x) if carrier == "Identity" else tf.constant(1.0)
        return -carried

    after = rewrite(of_x(model, ()), PASS).model
    assert nodes(after)["Neg"].input[1:] == ["^CheckNumerics"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        run(after, "y:0", x=float("nan"))


def test_an_edge_that_others_imply_goes():
    before = sketch(a="Effect", b="Effect a", c="Effect b ^a", d="Effect ^a ^c")
    after = rewrite(before, "remove_identities").model
    assert after == sketch(a="Effect", b="Effect a", c="Effect b", d="Effect ^c")


@pytest.mark.may_not_fire
def test_an_edge_that_only_a_fed_tensor_implies_stays():
    before = sketch(a="Effect", b="Effect a", c="Effect b ^a")
    assert rewrite(before, "remove_identities", inputs=["b"]).model == before


def test_constants_stay_in_their_branches():
    with switch_merge_control_flow():
        before = of_x(lambda x: tf.cond(x > 0, lambda: 1.0, lambda: 2.0), ())
    result = with_serving(before, PASS, verify="require")
    assert "marks a branch" in declined(result)["cond/switch_t"]
    assert [run(result.model, "y:0", x=x) for x in (1, -1)] == [1, 2]


def test_a_merge_does_not_take_over_the_edge_that_chooses_its_input():
    def model(x):
        sides = []
        for side, value in zip(tf.raw_ops.Switch(data=x, pred=x > 0), (x, -x), strict=True):
            with tf.control_dependencies([tf.identity(side)]):
                sides.append(tf.identity(value, name="side"))
        return tf.raw_ops.Merge(inputs=sides)[0]

    result = rewrite(of_x(model, ()), PASS)
    assert "Merge" in declined(result)["side"]
    assert [run(result.model, "y:0", x=x) for x in (3, -2)] == [-3, -2]


def test_it_keeps_reads_of_references_and_moves_between_devices():
    def model():
        with tf.device("/job:a"):
            x = placeholder()
        with tf.device("/job:b"):
            moved = tf.identity(x, name="moved")
        tf.add(moved, v1.Variable(1.0, name="w", use_resource=False), name="y")

    reasons = declined(rewrite(build(model), PASS, outputs=["y"]))
    assert "another device" in reasons["moved"]
    assert "reference variable" in reasons["w/read"]


def test_a_copy_stays_where_tensors_are_written_in_place():
    def model(x):
        return tf.raw_ops.InplaceAdd(x=tf.raw_ops.DeepCopy(x=x), i=[0], v=x[:1]) + x

    assert "in place" in declined(rewrite(of_x(model), PASS))["DeepCopy"]


def test_a_function_body_loses_its_identities_and_idle_control_outputs():
    before = of_x(tf.function(lambda v: -tf.identity(v), autograph=False))
    [function] = before.library.function
    function.node_def.add(name="done", op="NoOp", input=["^Neg"])
    function.signature.control_output.append("done")
    function.control_ret["done"] = "done"
    [after] = with_serving(before, PASS, verify="require").model.library.function
    assert (list(nodes(after)), after.signature.control_output) == (["Neg"], [])
