import os
import re
import subprocess
import sys

import pytest
import tensorflow as tf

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
    switch_merge_control_flow,
    v1,
)
from tests.support.installs import SCRIPTS


def shared(value=2.0, device=""):
    def model():
        with tf.device(device):
            constant = tf.constant(value, name="c")
        tf.negative(constant, name="a")
        tf.add(constant, constant, name="b")

    return build(model)


def clones(graph_or_function):
    return [name for name in nodes(graph_or_function) if "/clone_" in name]


@pytest.mark.slow
def test_it_equals_tensorflows_own_pass(tmp_path):
    graph_count = 25
    settings = {
        "TF_DUMP_GRAPH_PREFIX": str(tmp_path),
        "TF_CPP_VMODULE": "clone_constants_for_better_clustering=1",
        "TF_XLA_FLAGS": "--tf_xla_cpu_global_jit --tf_xla_auto_jit=2",
    }
    script = SCRIPTS / "dump_tensorflow_cloning.py"
    command = [sys.executable, script, str(graph_count)]
    subprocess.run(command, env=os.environ | settings, check=True, capture_output=True)

    def without_clone_numbers(graph_def):
        """Each clone is renamed after the one input that reads it."""
        by_name = nodes(graph_def)
        for user in graph_def.node:
            for slot, source in enumerate(user.input):
                if (match := re.fullmatch(r"(.*)/clone_\d+", source)) and source in by_name:
                    by_name[source].name = user.input[slot] = f"{match[1]} for {user.name} {slot}"
        return nodes(graph_def)

    dumps = sorted(tmp_path.glob("before_clone_constants*.pbtxt"))
    assert len(dumps) >= graph_count
    cloned = 0
    for dump in dumps:
        theirs = parse(dump.with_name(dump.name.replace("before", "after")).read_text())
        ours = rewrite(parse(dump.read_text()), "clone_constants")
        assert without_clone_numbers(ours.model) == without_clone_numbers(theirs), dump.name
        cloned += ours.report.diff.added_count
    assert cloned > graph_count


def test_the_last_use_keeps_the_original_and_a_second_run_changes_nothing():
    after = rewrite(shared(), "clone_constants").model
    assert nodes(after)["a"].input == ["c/clone_0"]
    assert nodes(after)["b"].input == ["c/clone_1", "c"]
    assert_same_answers(shared(), after, ["a:0", "b:0"])
    assert rewrite(after, "clone_constants").model == after


def test_being_an_output_counts_as_a_use():
    after = rewrite(shared(), "clone_constants", outputs=["c", "b"]).model
    assert nodes(after)["b"].input == ["c/clone_1", "c/clone_2"]


def test_a_control_edge_stays_on_the_original():
    before = shared()
    before.node.add(name="waits", op="NoOp", input=["^c"])
    after = rewrite(before, "clone_constants").model
    assert (len(clones(after)), nodes(after)["waits"].input) == (3, ["^c"])
    assert rewrite(after, "clone_constants").model == after


@pytest.mark.parametrize(
    ("value", "device", "options", "refusal"),
    [
        ([1.0] * 15, "", "", None),
        ([1.0] * 16, "", "", "more than 15"),
        ([1.0] * 16, "", "max_elements=16", None),
        (1.0, "/gpu:0", "", "host"),
        (1, "/gpu:0", "", None),
        (1.0, "", "default_device=GPU", "host"),
        (1.0, "/job:ps", "default_device=GPU", "host"),
        (1.0, "/cpu:0", "default_device=GPU", None),
    ],
)
def test_only_small_host_constants_qualify(value, device, options, refusal):
    result = rewrite(shared(value, device), f"clone_constants({options})")
    assert len(clones(result.model)) == (0 if refusal else 2)
    assert refusal is None or refusal in declined(result)["c"]


def test_a_named_input_can_still_be_fed():
    result = rewrite(shared(), "clone_constants", inputs=["c"])
    assert run(result.model, ["a:0", "b:0"], c=5.0) == [-5, 10]
    assert declined(result) == {"c": "it is an input"}


@pytest.mark.may_not_fire
def test_an_old_savers_file_name_can_still_be_fed(tmp_path):
    def model():
        name = tf.constant("model", name="save/Const")
        tf.raw_ops.SaveV2(
            prefix=tf.strings.join([name, ""]),
            tensor_names=["w"],
            shape_and_slices=[""],
            tensors=[7.0],
            name="write",
        )
        tf.raw_ops.RestoreV2(
            prefix=name, tensor_names=["w"], shape_and_slices=[""], dtypes=[tf.float32], name="w"
        )

    with session_for(rewrite(build(model), "clone_constants").model) as session:
        feed = {"save/Const:0": str(tmp_path / "checkpoint")}
        session.run("write", feed)
        assert session.run("w:0", feed) == 7
    assert (tmp_path / "checkpoint.index").exists()


def test_clones_stay_in_their_loop_and_branch():
    def twice(value):
        step = tf.constant(3.0)
        return value * step + step

    def model():
        x = placeholder(shape=())
        with switch_merge_control_flow():
            [grown] = v1.while_loop(
                lambda v: v < 50, lambda v: [twice(v)], [x], return_same_structure=True
            )
            tf.identity(tf.cond(x > 1, lambda: twice(grown), lambda: grown), name="y")

    before = build(model)
    after = rewrite(before, "clone_constants").model
    assert len(clones(after)) == 2
    for x in (0.0, 2.0):
        assert_same_answers(before, after, "y:0", x=x)


def test_it_works_in_a_function_body():
    @tf.function(autograph=False)
    def body(x):
        constant = tf.constant(3.0, name="c")
        return x * constant + constant

    before = build(lambda: tf.identity(body(placeholder()), name="y"))
    after = rewrite(before, "clone_constants").model
    assert nodes(after.library.function[0])["mul"].input == ["x", "c/clone_0:output:0"]
    assert_same_answers(before, after, "y:0", x=[1, -2])


def test_an_in_place_op_anywhere_stops_it():
    update = tf.function(lambda x: tf.raw_ops.InplaceAdd(x=x, i=[0], v=[1.0]), autograph=False)
    before = shared()
    before.MergeFrom(build(lambda: update(placeholder())))
    result = rewrite(before, "clone_constants")
    assert result.model == before
    assert "in-place" in next(iter(declined(result).values()))


@pytest.mark.may_not_fire
def test_an_unknown_dimension_or_a_bad_device_names_the_node():
    graph_def = shared([1.0])
    nodes(graph_def)["c"].device = "the fast one"
    with refused("INVALID_NODE", "'c' is on 'the fast one'"):
        rewrite(graph_def, "clone_constants")
    nodes(graph_def)["c"].attr["value"].tensor.tensor_shape.dim[0].size = -1
    with refused("INVALID_NODE", "'c' .* unknown dimension"):
        rewrite(graph_def, "clone_constants")
