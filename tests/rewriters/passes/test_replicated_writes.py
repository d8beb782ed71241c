import itertools
import re

import numpy as np
import pytest
import tensorflow as tf

from tests.support import corpus
from tests.support.graphs import build, declined, nodes, placeholder, rewrite, session_for, v1
from tests.support.replicas import bridge_writes, graph_of, keras_step, replicated, writes

BOTH = "forward_variable_writes hoist_replicated_writes"
raw = tf.raw_ops


def checked(graph_def, pipeline=BOTH, **options):
    result = rewrite(graph_def, pipeline, verify="require", **options)
    assert rewrite(result.model, pipeline, **options).model == result.model
    return result


def variable():
    return tf.Variable(tf.ones([3, 4]))


def read_after_write():
    v = variable()
    return replicated(lambda x: v.assign(x) * x)


def two_writes():
    v, w = variable(), variable()
    return replicated(lambda x: (v.assign(x), w.assign_sub(v + 1), v.assign(x * w), x)[-1])


def per_replica_handle():
    own, shared = [variable().handle, variable().handle], variable()

    def body(x, handle):
        raw.AssignVariableOp(resource=handle, value=x)
        shared.assign_add(x)
        return x

    return replicated(body, own)


def aliased_handle():
    v = variable()

    def body(x):
        write = raw.AssignVariableOp(resource=tf.identity(v.handle), value=x)
        with tf.control_dependencies([write]):
            return v * 2

    return replicated(body)


def handle_passed_to_a_call():
    v = variable()
    scaled = tf.function(lambda x: v * x, autograph=False)
    return replicated(lambda x: v.assign(scaled(x)) + x)


@pytest.mark.parametrize(
    "make",
    [
        read_after_write,
        two_writes,
        per_replica_handle,
        aliased_handle,
        handle_passed_to_a_call,
        keras_step,
    ],
)
@pytest.mark.slow
def test_it_hoists_what_the_bridge_hoists_and_the_bridge_accepts_it(make):
    concrete = make()
    before = graph_of(concrete)
    after = checked(before).model
    assert writes(after, inside=False) == bridge_writes(before, concrete) != []
    assert set(bridge_writes(after, concrete)) == set(writes(after, inside=False))
    assert len(writes(after, inside=True)) == (make is per_replica_handle)


@pytest.mark.parametrize(
    "program",
    [" ".join(p) for p in itertools.product(["Wa", "Ra", "Wb", "Wp", "Ca"], repeat=3)][::3],
)
@pytest.mark.may_not_fire
def test_it_equals_tensorflows_own_pass(program):
    """Each step writes, reads or calls a function with a shared variable, or a replica's own."""
    steps = program.split()
    handle, value = "tensor<*x!tf_type.resource<tensor<3x4xf32>>>", "tensor<3x4xf32>"
    lines = {
        "W": '"tf.AssignVariableOp"(%{1}, %x) {{step = {0}}} : ({2}, {3}) -> ()',
        "R": '%r{0} = "tf.ReadVariableOp"(%{1}) : ({2}) -> {3}',
        "C": '"tf.Odd"(%{1}) : ({2}) -> ()',
    }
    body = "\n".join(lines[s[0]].format(i, s[1], handle, value) for i, s in enumerate(steps))
    arguments = ", ".join(f"%{name}: {handle}" for name in ("a", "b", "p0", "p1"))
    text = f"""func.func @main({arguments}, %x: {value}) {{
        tf_device.replicate([%p0, %p1] as %p: {handle}) {{n = 2 : i32}} {{
          {body}
          tf_device.return }}
        func.return }}"""
    theirs = tf.mlir.experimental.run_pass_pipeline(
        text, "func.func(tf-hoist-replicate-invariant-resource-writes)"
    )
    expected = re.findall(r"step = (\d)", theirs.partition("tf_device.return")[2])

    handles = {name: variable().handle for name in "ab"}

    def in_order(x, own):
        last = []
        for index, (kind, name) in enumerate(steps):
            resource, named = handles.get(name, own), f"step{index}"
            with tf.control_dependencies(last):
                if kind == "W":
                    last = [raw.AssignVariableOp(resource=resource, value=x, name=named)]
                else:
                    last = [raw.ReadVariableOp(resource=resource, dtype=x.dtype, name=named).op]
        return x, *last

    graph_def = graph_of(replicated(in_order, [variable().handle, variable().handle]))
    for index, (kind, _) in enumerate(steps):
        if kind == "C":
            nodes(graph_def)[f"step{index}"].op = "Odd"
    after = rewrite(graph_def, "hoist_replicated_writes").model
    ours = [
        n.name[-1]
        for n in after.node
        if re.fullmatch(r"step\d", n.name) and "_tpu_replicate" not in n.attr
    ]
    assert sorted(ours) == sorted(expected)


def test_without_forwarding_a_read_or_an_update_stops_it():
    result = checked(graph_of(two_writes()), "hoist_replicated_writes")
    assert "forward_variable_writes first" in declined(result)["AssignSubVariableOp"]
    assert "another access" in declined(result)["AssignVariableOp"]


@pytest.mark.may_not_fire
def test_a_call_after_the_write_stops_it():
    v = variable()
    bump = tf.function(lambda: v.assign_add(v), autograph=False)
    result = checked(graph_of(replicated(lambda x: (v.assign(x), bump())[1])))
    assert writes(result.model, inside=False) == []


def test_an_output_is_reused_and_an_unreduced_value_is_noted():
    v, w = variable(), variable()

    def body(x):
        doubled = x * 2
        v.assign(doubled, read_value=False)
        w.assign(v1.tpu.cross_replica_sum(x), read_value=False)
        return doubled

    result = checked(graph_of(replicated(body)))
    assert nodes(result.model)["AssignVariableOp"].input[1] == "output0"
    assert [note.split()[0] for note in result.report.passes[1].notes] == ["AssignVariableOp"]


def two_regions():
    """A TensorFlow 1 graph: the second region, and a read outside, wait for the first's write."""
    v = v1.get_variable("v", initializer=np.float32([1, 2]), use_resource=True)
    twin = raw.VarHandleOp(dtype=tf.float32, shape=[2], shared_name="v")

    def first(x):
        seen = raw.ReadVariableOp(resource=twin, dtype=tf.float32)
        write = raw.AssignVariableOp(resource=v.handle, value=seen + x, name="write")
        return seen, write

    def second(x):
        with tf.control_dependencies([raw.AssignAddVariableOp(resource=v.handle, value=x)]):
            return v1.tpu.cross_replica_sum(v.read_value(), [[0, 2], [1, 3]])

    x = placeholder()
    seen = v1.tpu.replicate(first, [[x], [x * 10]])
    with tf.control_dependencies([seen[1][0]]):
        tf.identity(v.read_value(), name="between")
    sums = v1.tpu.replicate(second, [[seen[1][0] * r] for r in range(4)])
    tf.identity(sums, name="y")


def test_expansion_gives_each_replica_its_own_view_and_keeps_replica_0s_write():
    hoisted = checked(build(two_regions), outputs="y,between,v/Assign").model
    assert writes(hoisted, inside=True) == []
    for graph_def in (build(two_regions), hoisted):
        expanded = rewrite(graph_def, "expand_replicas", verify="require", outputs="between").model
        assert not any("TPU" in node.op for node in expanded.node)
        with session_for(expanded) as session:
            session.run("v/Assign")
            assert list(session.run("between:0", {"x:0": [1, 1]})) == [2, 3]
            session.run("v/Assign")
            # The first region leaves [2, 3]. Replica r then adds r times [1, 2] to its own view.
            sums = session.run("y:0", {"x:0": [1, 1]})[:, 0].tolist()
            assert sums == [[6, 10], [8, 14], [6, 10], [8, 14]]
            assert list(session.run("v/Read/ReadVariableOp:0")) == [2, 3]


@pytest.mark.parametrize("fetched", ["NoOp", "output0"])
def test_running_the_regions_own_end_still_writes(fetched):
    def model():
        v = v1.get_variable("v", [2], use_resource=True)

        def body(x):
            with tf.control_dependencies([write := v.assign(x, read_value=False)]):
                return tf.identity(x), write

        v1.tpu.replicate(body, [[placeholder()]] * 2)

    assert writes(checked(build(model), outputs=fetched).model, inside=True) == []


def test_it_works_in_a_function_body():
    def model():
        v = v1.get_variable("v", [2], use_resource=True)

        def body(x):
            return v.assign_add(v1.tpu.cross_replica_sum(x)) * x

        def step(x):
            return v1.tpu.replicate(body, [[x], [-2 * x]])

        tf.identity(tf.function(step, autograph=False)(placeholder()), name="y")

    [function] = checked(build(model), outputs="y").model.library.function
    assert "_tpu_replicate" not in nodes(function)["AssignAddVariableOp"].attr


def test_unordered_updates_and_writes_in_a_branch_stay():
    def model():
        v, w = (v1.get_variable(name, [2], use_resource=True) for name in "vw")

        def body(x):
            adds = [raw.AssignAddVariableOp(resource=v.handle, value=x, name=n) for n in "ab"]
            handle = raw.Switch(data=w.handle, pred=x[0] > 0)[1]
            return x, *adds, raw.AssignVariableOp(resource=handle, value=x, name="maybe")

        v1.tpu.replicate(body, [[placeholder()]] * 2)

    result = rewrite(build(model), BOTH)
    assert result.report.diff.identical
    assert "branch" in declined(result)["maybe"]


@pytest.mark.parametrize("path", corpus.models("graphdef", "pbtxt"))
@pytest.mark.may_not_fire
@pytest.mark.slow
def test_the_training_preset_keeps_real_graphs_importable(path, cli, tmp_path):
    def imports(content):
        try:
            with tf.Graph().as_default():
                tf.import_graph_def(v1.GraphDef.FromString(content), name="")
        except (ValueError, tf.errors.OpError):
            return False
        return True

    assert cli("rewrite", path, "-o", tmp_path / "in.pb", "-p", "", "--verify", "off")[0] == 0
    before = (tmp_path / "in.pb").read_bytes()
    assert imports(rewrite(before, "training").model) or not imports(before)


def test_a_tensorflow_1_graph_still_saves_and_restores(tmp_path):
    def model():
        weights = [v1.get_variable(name, [2], use_resource=name == "b") for name in "ab"]
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(weights[0] * weights[1]), name="train")
        v1.global_variables_initializer()
        v1.train.Saver()

    after = rewrite(build(model), "training", verify="require")
    assert after.report.diff.added_count > 0
    feed = {"save/Const:0": str(tmp_path / "checkpoint")}
    with session_for(after.model) as session:
        session.run("init")
        session.run("train")
        session.run("save/control_dependency:0", feed)
        saved = session.run("a:0")
    with session_for(after.model) as session:
        session.run("save/restore_all", feed)
        np.testing.assert_array_equal(session.run("a:0"), saved)
