import pytest
import tensorflow as tf
from tensorflow.core.framework.op_def_pb2 import OpList
from tensorflow.python.client import pywrap_tf_session as c_api

from graphwright_rewriters.analysis.effects import ANY, EffectAnalysis
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.graph.traits import effect_of
from tests.support.graphs import build, placeholder, sketch, v1

A, B = ((b"localhost", name) for name in (b"a", b"b"))
# TensorFlow marks these only to keep its own optimizers from folding or merging them.
STATEFUL_BY_MARK_ALONE = {
    "_Arg",
    "_Retval",
    "DeepCopy",
    "Empty",
    "GuaranteeConst",
    "StatelessRandomGetAlg",
}


def effects_of(body, op):
    """The effects of the last top-level node with this op, in a graph with variables a and b."""

    def model():
        body(
            *(v1.get_variable(name, [], use_resource=True) for name in "ab"), placeholder(shape=())
        )

    graph = load_graph(build(model))
    *_, node = graph.main.with_op(op)
    return EffectAnalysis(graph).of(node)


def traced(function):
    return tf.function(function, autograph=False)


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (
            lambda a, b, x: traced(lambda: traced(lambda: a.assign(b))())(),
            "StatefulPartitionedCall",
        ),
        (lambda a, b, x: tf.cond(x > 0, lambda: a.assign(x) * 1, lambda: b * 1), "If"),
        (lambda a, b, x: tf.while_loop(lambda v: v < b, lambda v: [a.assign(v) + 1], [x]), "While"),
    ],
)
def test_effects_are_followed_into_functions(body, op):
    effects = effects_of(body, op)
    assert (effects.writes, B in effects.reads, effects.unknown) == ({A}, True, False)


def test_a_handle_that_a_branch_chooses_may_be_either():
    def body(a, b, x):
        chosen = tf.cond(x > 0, lambda: a.handle, lambda: b.handle)
        tf.raw_ops.AssignVariableOp(resource=tf.identity(chosen), value=x)

    assert effects_of(body, "AssignVariableOp").writes == {A, B}


def test_handles_that_a_loop_swaps_may_be_anything():
    def body(a, b, x):
        def swap(i, first, second):
            tf.raw_ops.AssignVariableOp(resource=first, value=i)
            return i + 1, second, first

        tf.while_loop(lambda i, *_: i < 2, swap, [x, a.handle, b.handle])

    assert ANY in effects_of(body, "While").writes


def test_anonymous_variables_are_distinct_and_an_unknown_op_may_do_anything():
    graph_def = sketch(a="VarHandleOp", b="VarHandleOp", odd="Odd")
    for node in graph_def.node[:2]:
        node.attr["shared_name"].s = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"
    graph = load_graph(graph_def)
    effects = EffectAnalysis(graph)
    first, second = (effects.resources(graph.main.find_tensor(name)) for name in "ab")
    assert first and first.isdisjoint(second)
    assert effects.of(graph.main.get("odd")).unknown


def test_no_op_of_the_registry_is_taken_for_pure_that_is_not():
    registry = OpList.FromString(c_api.TF_GetBuffer(c_api.TF_GetAllOpList())).op
    listed = [(op, family) for op in registry if (family := effect_of(op.name))]
    assert len(listed) > 700

    def names(test):
        return {op.name for op, family in listed if test(op, family)}

    def has_handle(arguments):
        return any(arg.is_ref or arg.type == tf.resource.as_datatype_enum for arg in arguments)

    def has_seed(op):
        draws_nothing = op.name == "ComputeAccidentalHits"  # Its kernel never reads its seed.
        return any(attr.name == "seed2" for attr in op.attr) and not draws_nothing

    assert names(lambda op, family: has_seed(op)) == names(lambda op, family: family == "random")
    assert names(lambda op, family: family == "pure" and op.is_stateful) == STATEFUL_BY_MARK_ALONE
    assert names(lambda op, family: family == "pure" and has_handle(op.input_arg)) == {
        "RefIdentity",
        "DebugGradientRefIdentity",
    }
    assert names(lambda op, family: family == "reader" and has_handle(op.output_arg)) == set()
    assert not names(lambda op, family: family == "pure" and any("func" in a.type for a in op.attr))
