import json
import shutil
import subprocess
import sys
from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import graphwright
from graphwright_rewriters import verify
from graphwright_rewriters.corert import program
from graphwright_rewriters.corert.attributes import DTYPES, TYPES
from graphwright_rewriters.corert.executor import Execution
from graphwright_rewriters.driver.edit import edit
from graphwright_rewriters.driver.plan import make_plan
from graphwright_rewriters.isolation.session import RunError
from graphwright_rewriters.options import Options
from tests.support import corpus
from tests.support.graphs import (
    DIFFERENT,
    NOT_VERIFIED,
    build,
    declined,
    nodes,
    of_x,
    parse,
    placeholder,
    refused,
    rewrite,
    switch_merge_control_flow,
    v1,
)
from tests.support.mlir import normalized, read_program
from tests.support.replicas import graph_of

raw = tf.raw_ops


def lowered_model(graph_def, outputs=()):
    options = Options(pipeline="lower_to_corert", outputs=outputs)
    return edit(make_plan({"m": graph_def.SerializeToString()}, options)).result


def lower(graph_def, outputs=(), verify="require"):
    """The program as MLIR reads it, which must be all of what the executor was given."""
    result = rewrite(graph_def, "lower_to_corert", outputs=outputs, verify=verify)
    parsed = normalized(read_program(result.model))
    assert parsed == normalized(lowered_model(graph_def, outputs).program)
    return parsed


def op_counts(lowered):
    return Counter(op.name for function in lowered.functions for op in function.ops)


def op_for(lowered, source):
    return next(op for f in lowered.functions for op in f.ops if op.source == source)


def waits_for(lowered, later, earlier):
    pending, makers = (
        [op_for(lowered, later)],
        {r: op for op in lowered.functions[0].ops for r in op.results},
    )
    for op in pending:
        pending += [makers[value] for value in op.operands if value in makers]
    return any(op.source == earlier for op in pending[1:])


@pytest.mark.parametrize("path", corpus.models("graphdef"))
def test_frozen_public_models_keep_their_answers(path):
    graph_def = v1.GraphDef.FromString(path.read_bytes())
    if {"Switch", "VariableV2"} & {node.op for node in graph_def.node}:
        with refused("CANNOT_LOWER", "Switch/Merge|reference type"):
            rewrite(graph_def, "prune lower_to_corert")
    else:
        lower(graph_def)


def test_a_keras_model_with_a_loop():
    model = keras.Sequential([keras.Input((5, 3)), keras.layers.LSTM(4), keras.layers.Dense(2)])
    concrete = tf.function(model).get_concrete_function(tf.TensorSpec([None, 5, 3]))
    frozen = convert_variables_to_constants_v2(concrete, lower_control_flow=False)
    assert op_counts(lower(frozen.graph.as_graph_def(), ["Identity"]))["corert.while"] == 1


def test_a_training_step_with_variables():
    layers = [keras.layers.Dense(3), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    model, optimizer = keras.Sequential([keras.Input((4,)), *layers]), keras.optimizers.Adam()

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model(x + tf.random.normal([4]), training=True)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    lower(graph_of(step.get_concrete_function(tf.TensorSpec([5, 4]))))


def test_calls_branches_cases_and_tables():
    def model(x):
        entries = tf.lookup.KeyValueTensorInitializer(tf.range(2, dtype=tf.int64), [3.0, 5.0])
        gain = tf.lookup.StaticHashTable(entries, 1.0).lookup(tf.argmax(x[0]))
        called = tf.function(tf.tanh, autograph=False)(x * v1.placeholder_with_default(2.0, ()))
        chosen = tf.cond(x[0, 0] > 0, lambda: called, lambda: x * gain)
        return tf.switch_case(tf.cast(x[0, 1], tf.int32), [lambda: chosen, lambda: -chosen])

    lowered = lower(of_x(model), ["y"])
    counts = op_counts(lowered)
    assert (counts["tfrt.call"], counts["corert.cond"]) == (1, 1)
    for function in lowered.functions:
        names = [op.name for op in function.ops]
        assert names.count("corert.get_op_handler") == any("executeop" in name for name in names)
    [[key, branches]] = op_for(lowered, "switch_case/indexed_case").attrs["op_func_attrs"]
    assert key == b"branches"
    assert set(branches) < {function.name for function in lowered.functions}


def test_every_port_of_an_unconsumed_node_is_a_result():
    assert lower(build(lambda: tf.identity_n([placeholder()] * 2, name="y"))).outputs == [
        "y",
        "y:1",
    ]


def unordered_accesses():
    a, b = (raw.VarHandleOp(dtype=tf.float32, shape=[2], shared_name=name) for name in "ab")
    reads = [raw.ReadVariableOp(resource=a, dtype=tf.float32, name=name) for name in ("r1", "r2")]
    x = placeholder()
    with tf.control_dependencies(reads):
        write = raw.AssignVariableOp(resource=a, value=x, name="wa")
    other = raw.AssignVariableOp(resource=b, value=x, name="wb")
    with tf.control_dependencies([write]):
        reads.append(raw.ReadVariableOp(resource=a, dtype=tf.float32, name="r3"))
    with tf.control_dependencies([other]):
        tf.stack(reads, name="y")


def test_only_conflicts_are_ordered():
    lowered = lower(build(unordered_accesses))
    for first, second in (("r1", "r2"), ("wa", "wb")):
        assert not waits_for(lowered, first, second)
        assert not waits_for(lowered, second, first)
    assert all(waits_for(lowered, *pair) for pair in (("wa", "r1"), ("wa", "r2"), ("r3", "wa")))
    counts = rewrite(build(unordered_accesses), "lower_to_corert").report.passes[0].changes
    figures = {count.name: count.count for count in counts}
    assert (figures["effects"], figures["effects in the longest chain"]) == (5, 3)
    assert (figures["handlers"], figures["merges"], figures["remote tasks"]) == (1, 2, 0)


def test_a_conflict_that_the_graph_leaves_open_gets_one_fixed_order():
    graph_def = build(unordered_accesses)
    del nodes(graph_def)["wa"].input[2:]
    assert waits_for(lower(graph_def, verify="off"), "wa", "r2")


@pytest.mark.parametrize("source", ["wa", "r3"])
def test_a_dropped_chain_is_noticed(source):
    model = lowered_model(build(unordered_accesses))
    op_for(model.program, source).operands[1] = model.program.functions[0].arguments[0]
    assert verify.verify(model.source, model, Options(), 0).verdict == DIFFERENT


@pytest.mark.parametrize("through_constant", [False, True])
def test_an_assert_still_guards_its_op(through_constant):
    def model(x):
        table = tf.constant([1.0, 2.0])
        with tf.control_dependencies([tf.group(raw.Assert(condition=x < 2, data=["too big"]))]):
            if not through_constant:
                return raw.Gather(params=table, indices=x, name="guarded")
            table = tf.constant([1.0, 2.0])
        return raw.Gather(params=table, indices=x, name="guarded")

    lowered = lower(of_x(model, (), tf.int32))
    assert op_for(lowered, "guarded").name == "corert.executeop.seq"
    for seed in range(10):
        with pytest.raises(RunError, match="too big"):
            Execution(lowered, seed, {}).run([tf.constant(7)])


@pytest.mark.parametrize(
    "dtype", [d for d in DTYPES.values() if d.is_numpy_compatible], ids=lambda d: d.name
)
@pytest.mark.parametrize("values", [[[1, 0, 1]] * 2, [[1] * 3] * 2, 1, [[], []]], ids=str)
def test_each_dtype_of_constant(dtype, values):
    array = np.array(values, bytes if dtype == tf.string else dtype.as_numpy_dtype)
    graph_def = build(lambda: tf.identity(tf.constant(array, dtype), name="y"))
    lowered = lower(graph_def, verify="require" if np.size(values) else "off")
    assert op_for(lowered, "y").attrs["op_attrs"] == [[b"T", TYPES[dtype.as_datatype_enum]]]


def test_odd_names_and_values_stay_text():
    def model():
        tf.constant([b'"\\\n\0\xff', "é".encode(), b""], name="strings")
        tf.constant([np.nan, np.inf, -0.0], name="floats")
        tf.zeros([1 << 14, 1 << 10], name="splat")

    graph_def = build(model)
    nodes(graph_def)["strings"].name = name = 'a") "evil"() \\ é\n'
    assert op_for(lower(graph_def, [name, "floats"]), name).attrs["value"][0] == b'"\\\n\0\xff'
    assert len(rewrite(graph_def, "lower_to_corert").model) < 2000


def test_each_kind_of_attribute():
    graph_def = parse("""node { name: "odd" op: "Odd"
        attr { key: "b" value { b: true } }  attr { key: "f" value { f: -inf } }
        attr { key: "fs" value { list { f: [0.1, nan] } } }  attr { key: "i" value { i: -3 } }
        attr { key: "none" value { list {} } }  attr { key: "s" value { s: "\\377" } }
        attr { key: "shapes" value { list { shape { dim { size: 2 } dim { size: -1 } }
                                            shape { unknown_rank: true } shape {} } } }
        attr { key: "t" value { tensor { dtype: DT_INT32 tensor_shape { dim { size: 2 } }
                                         int_val: [1, 2] } } }
        attr { key: "types" value { list { type: [DT_RESOURCE, DT_VARIANT] } } }
        attr { key: "then" value { func { name: "f1" } } }
        attr { key: "_private" value { i: 1 } } }
        library { function { signature { name: "f1" } } }""")
    op = op_for(lower(graph_def, verify="off"), "odd")
    assert dict(op.attrs["op_attrs"]) == {
        b"b": True,
        b"f": program.FloatAttr(0xFF800000),
        b"fs": [program.FloatAttr(0x3DCCCCCD), program.FloatAttr(0x7FC00000)],
        b"i": -3,
        b"none": [],
        b"s": b"\xff",
        b"shapes": [program.ShapeAttr((2, -1)), program.ShapeAttr(None), program.ShapeAttr(())],
        b"t": program.DenseAttr(program.TypeAttr("i32"), (2,), np.int32([1, 2]).tobytes()),
        b"types": [program.TypeAttr("!corert.resource"), program.TypeAttr("!corert.variant")],
    }
    assert op.attrs["op_func_attrs"] == [[b"then", b"f1"]]
    assert (
        rewrite(graph_def, "lower_to_corert", verify="auto").report.verification.verdict
        == NOT_VERIFIED
    )


def test_default_and_derived_attributes_are_filled_in():
    graph_def = of_x(lambda x: tf.add_n([x, tf.nn.leaky_relu(x)]))
    for name in ("AddN", "LeakyRelu"):
        nodes(graph_def)[name].ClearField("attr")
    lowered = lower(graph_def, verify="off")
    assert op_for(lowered, "AddN").attrs["op_attrs"] == [[b"N", 2], [b"T", program.TypeAttr("f32")]]
    assert [key for key, _ in op_for(lowered, "LeakyRelu").attrs["op_attrs"]] == [b"T", b"alpha"]


def test_spellings_of_one_device_share_a_handler():
    devices = [
        "/cpu:0",
        "CPU:0",
        "/job:localhost/replica:0/task:0/device:CPU:0",
        "/gpu:1",
        "/job:ps",
        "??",
    ]
    graph_def = of_x(lambda x: [tf.negative(x, name=f"n{i}") for i in range(len(devices))])
    for index, device in enumerate(devices):
        nodes(graph_def)[f"n{index}"].device = device
    handlers = [op.attrs.get("op_handler_name") for op in lower(graph_def).functions[0].ops[:3]]
    assert handlers == [b"/device:CPU:0", b"/device:GPU:1", None]
    assert declined(rewrite(graph_def, "lower_to_corert")).keys() == {"n4", "n5"}


def test_one_error_lists_every_obstacle():
    def model():
        v1.Variable(1.0, name="old", use_resource=False)
        with switch_merge_control_flow():
            tf.cond(placeholder("flag", (), tf.bool), lambda: 1, lambda: 2)
        tf.cast(placeholder(), tf.dtypes.experimental.float8_e5m2, name="tiny")

    graph_def = build(model)
    graph_def.MergeFrom(
        parse("""
        node { name: "blank" op: "Odd" attr { key: "a" value { placeholder: "T" } } }
        node { name: "words" op: "Odd" attr { key: "a" value { tensor { dtype: DT_STRING } } } }
        node { name: "lost" op: "PartitionedCall"
               attr { key: "f" value { func { name: "gone" } } } }""")
    )
    with pytest.raises(graphwright.InvalidInputError) as caught:
        rewrite(graph_def, "lower_to_corert")
    reasons = {line.split()[0].strip("'"): line for line in str(caught.value).splitlines()[1:]}
    expected = {
        "old": "freeze",
        "cond/Merge": "resolve_branches",
        "tiny": "'DstT', which is of the unsupported type float8_e5m2",
        "blank": "'a', which has no value",
        "words": "tensor of string",
        "lost": "does not have",
    }
    assert all(words in reasons[name] for name, words in expected.items()), reasons


def test_the_list_of_obstacles_is_bounded():
    def loops():
        with switch_merge_control_flow():
            v1.while_loop(lambda *i: i[0] < 3, lambda *i: [n + 1 for n in i], [0] * 9)

    with refused("CANNOT_LOWER", r"(?s)Switch/Merge loop.*and \d+ more"):
        rewrite(build(loops), "lower_to_corert")


def test_the_command_writes_mlir_and_nothing_may_follow(cli, server, tmp_path):
    (tmp_path / "m.pb").write_bytes(build(unordered_accesses).SerializeToString())
    command = ["rewrite", tmp_path / "m.pb", "--server", server, "-o"]
    status, printed = cli(*command, tmp_path / "m.mlir", "-p", "prune lower_to_corert")
    assert (status, "Verdict: equivalent" in printed) == (0, True)
    assert read_program((tmp_path / "m.mlir").read_bytes()).outputs == ["y"]
    assert cli(*command, tmp_path / "out.pb", "-p", "lower_to_corert")[0] == 2
    assert cli(*command, tmp_path / "out.mlir", "-p", "prune")[0] == 2
    with refused("INVALID_PIPELINE", "ends a pipeline"):
        rewrite(b"not even read", "lower_to_corert prune")


def test_remote_tasks_run_on_real_servers(tmp_path):
    def model(x):
        handles = []
        for task in range(2):
            with tf.device(f"/job:worker/task:{task}/cpu:0"):
                handles.append(raw.VarHandleOp(dtype=tf.float32, shape=[2], shared_name=f"v{task}"))
                with tf.control_dependencies([raw.AssignVariableOp(resource=handles[-1], value=x)]):
                    doubled = raw.AssignAddVariableOp(resource=handles[-1], value=x)
                with tf.control_dependencies([doubled]):
                    x = raw.ReadVariableOp(resource=handles[-1], dtype=tf.float32)
        return x + 1

    graph_def = of_x(model, (2,))
    counts = op_counts(lower(graph_def))
    once = ("get_distributed_context", "test_create_remote_chain_manager")
    assert [counts[f"tfrt_dist.{name}"] for name in (*once, "get_task_handle")] == [1, 1, 2]
    assert (
        counts["tfrt_dist.get_chain_for_task_handle"]
        == counts["tfrt_dist.set_chain_for_task_handle"]
        == 6
    )
    (tmp_path / "m.mlir").write_bytes(rewrite(graph_def, "lower_to_corert").model)
    # TensorFlow's servers listen on every interface, so they get a network that has only loopback.
    private_network = ["unshare", "--net", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*private_network, "true"]).returncode:
        pytest.skip("no private network namespace can be made here")
    command = [
        *private_network,
        sys.executable,
        "-m",
        "tests.support.scripts.run_on_two_tasks",
        tmp_path / "m.mlir",
    ]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert json.loads(ran.stdout) == {"results": [[5, 9]] * 5, "tasks": ["task:0", "task:1"]}, (
        ran.stderr
    )
