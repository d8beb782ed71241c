"""Seeded faults to put in a graph, and a plain TensorFlow run that tells whether one matters."""

import numpy as np
import tensorflow as tf

from tests.support.graphs import all_nodes, session_for, v1

_BINARY_OPS = {"Sub", "RealDiv", "MatMul", "Greater", "Less", "Maximum", "ConcatV2", "AddV2", "Mul"}
_WRITE_OPS = {"AssignAdd", "AssignSub", "AssignAddVariableOp", "AssignSubVariableOp"}
_ATTRS = {"transpose_b", "alpha", "epsilon", "exclusive", "reverse", "keep_dims", "padding"}


def _swap_operands(node, rng):
    if node.op not in _BINARY_OPS or node.input[0] == node.input[1]:
        return False
    node.input[0], node.input[1] = node.input[1], node.input[0]
    return True


def _change_constant(node, rng):
    if node.op != "Const" or node.attr["dtype"].type not in (tf.float32, tf.int32):
        return False
    value = tf.make_ndarray(node.attr["value"].tensor)
    if not value.size:
        return False
    place = rng.randrange(value.size)
    step = rng.choice([0.01, 0.1, 1]) * (np.abs(value).max() or 1)
    value.flat[place] += step if value.dtype.kind == "f" else 1
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
    return True


def _change_attribute(node, rng):
    names = sorted(_ATTRS.intersection(node.attr))
    if not names:
        return False
    value = node.attr[rng.choice(names)]
    match value.WhichOneof("value"):
        case "b":
            value.b = not value.b
        case "f":
            value.f *= rng.choice([2, 100])
        case "s":
            value.s = b"VALID" if value.s == b"SAME" else b"SAME"
    return True


def _take_wrong_branch(node, rng):
    if node.op in ("If", "StatelessIf"):
        node.attr["then_branch"].func.name = node.attr["else_branch"].func.name
    elif node.op in ("Select", "SelectV2"):
        node.input[1] = node.input[2]
    else:
        return False
    return True


def _lose_write(node, rng):
    if node.op in _WRITE_OPS or node.op.startswith("Apply"):
        controls = [name for name in node.input if name.startswith("^")]
        node.op = "NoOp"
        node.input[:] = controls
        node.ClearField("attr")
        return True
    return False


KINDS = {
    "swapped operands": _swap_operands,
    "changed constant": _change_constant,
    "changed attribute": _change_attribute,
    "wrong branch": _take_wrong_branch,
    "lost write": _lose_write,
}


def mutate(graph_def, kind, rng):
    """A copy with one fault of this kind, or None if the graph has no place for one."""
    mutant = v1.GraphDef.FromString(graph_def.SerializeToString())
    everywhere = all_nodes(mutant)
    if kind == "wrong branch" and _flip_switches(mutant, rng):
        return mutant
    rng.shuffle(everywhere)
    return mutant if any(KINDS[kind](node, rng) for node in everywhere) else None


def _flip_switches(graph_def, rng):
    predicates = [node for node in graph_def.node if node.name.endswith("pred_id")]
    if predicates:
        predicate = rng.choice(predicates)
        predicate.op = "LogicalNot"
        predicate.ClearField("attr")
    return bool(predicates)


def observe(graph_def, outputs, all_feeds):
    """For each set of feeds: the outputs and the variables afterwards, or None if the run fails."""
    options = v1.RunOptions(timeout_in_ms=2000)
    variables = [node for node in graph_def.node if node.op in ("VariableV2", "VarHandleOp")]
    try:
        with session_for(graph_def) as session:
            find = session.graph.as_graph_element
            state = [
                tf.raw_ops.ReadVariableOp(resource=find(f"{node.name}:0"), dtype=tf.float32)
                if node.op == "VarHandleOp"
                else find(f"{node.name}:0")
                for node in variables
            ]
            fetches = [next(iter(find(name).outputs), find(name)) for name in outputs]
            seen = []
            for feeds in all_feeds:
                session.run([f"{node.name}/Assign" for node in variables])
                values = [session.run(fetch, feeds, options) for fetch in fetches]
                seen += [np.array(v) for v in (*values, *session.run(state)) if v is not None]
            return seen
    except (tf.errors.OpError, ValueError):
        return None


def behaves_differently(expected, actual):
    """Whether a run failed, or some value moved by a thousandth of its tensor's scale."""

    def differs(old, new):
        if old.shape != new.shape or old.dtype.kind != "f":
            return not np.array_equal(old, new)
        allowed = 1e-3 * np.abs(old[np.isfinite(old)]).max(initial=0)
        return not np.allclose(new, old, rtol=0, atol=allowed, equal_nan=True)

    return actual is None or any(map(differs, expected, actual))


def random_graph_feeds(count):
    rng = np.random.default_rng(12345)
    return [
        {
            "x:0": rng.normal(size=(rng.integers(1, 6), 4)) * rng.choice([0.1, 1, 10]),
            "training:0": i % 2,
        }
        for i in range(count)
    ]
