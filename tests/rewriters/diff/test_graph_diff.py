import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from graphwright_protos.v1.report_pb2 import ScopeDiff
from graphwright_rewriters import engine
from graphwright_rewriters.diff.graphs import diff_graphs
from tests.support.graphs import build, placeholder, sketch, v1

NAMES = st.sampled_from("abcde")
# Each node is plain data here, so that the naive diff is nothing but `!=`.
NODE = st.fixed_dictionaries(
    {
        "op": st.sampled_from(["A", "B"]),
        "device": st.sampled_from(["", "/cpu:0"]),
        "data": st.lists(st.tuples(NAMES, st.integers(0, 1)), max_size=2),
        "controls": st.sets(NAMES, max_size=2),
        "attr f": st.sampled_from([None, "0.0", "-0.0", "nan"]),
    }
)
SCOPE = st.dictionaries(NAMES, NODE)


@st.composite
def pairs(draw):
    before = draw(st.dictionaries(st.sampled_from(["", "f", "g"]), SCOPE))
    after = {name: dict(scope) for name, scope in before.items() if draw(st.integers(0, 5))}
    for scope in after.values():
        for name, other in draw(SCOPE).items():
            field = draw(st.sampled_from(list(other)))
            scope[name] = {**scope.get(name, other), field: other[field]}
        scope.pop(draw(NAMES), None)
    return (before, after) if draw(st.booleans()) else (after, before)


def to_proto(model, random):
    graph_def = v1.GraphDef()
    for scope_name, scope in model.items():
        stored = graph_def.node
        if scope_name:
            stored = graph_def.library.function.add(signature={"name": scope_name}).node_def
        for name in random.sample(sorted(scope), len(scope)):
            node = scope[name]
            proto = stored.add(name=name, op=node["op"], device=node["device"])
            for source, port in node["data"]:
                short = port == 0 and not scope_name and random.random() < 0.5
                proto.input.append(source if short else f"{source}:{port}")
            controls = sorted(node["controls"])
            proto.input.extend(f"^{c}" for c in random.sample(controls, len(controls)))
            if node["attr f"]:
                proto.attr["f"].f = float(node["attr f"])
    return graph_def


@given(pairs(), st.randoms())
def test_the_diff_equals_a_naive_one(pair, random):
    old, new = ({(s, n): v for s, scope in m.items() for n, v in scope.items()} for m in pair)
    diff = diff_graphs(to_proto(pair[0], random), to_proto(pair[1], random), (0, 0))

    def listed(kind):
        return {(s.name, node.name): node for s in diff.scopes for node in getattr(s, kind)}

    changed = {key for key in old.keys() & new.keys() if old[key] != new[key]}
    assert listed("added").keys() == new.keys() - old.keys()
    assert listed("removed").keys() == old.keys() - new.keys()
    assert listed("changed").keys() == changed
    for kind in ("added", "removed", "changed"):
        assert getattr(diff, f"{kind}_count") == len(listed(kind))
    for key, node in listed("changed").items():
        aliases = {"input 0": "data", "input 1": "data", "control inputs": "controls"}
        fields = {aliases.get(change.field, change.field) for change in node.fields}
        assert fields == {field for field in old[key] if old[key][field] != new[key][field]}
    assert diff.identical == (old == new and pair[0].keys() - {""} == pair[1].keys() - {""})
    assert (diff.before.nodes, diff.after.nodes) == (len(old), len(new))


def test_one_changed_weight_shows_without_printing_the_tensor():
    weights = [[1.0] * 1000, [1.0] * 999 + [2.0]]
    graphs = [build(lambda w=w: tf.constant(w, name="w")) for w in weights]
    diff = diff_graphs(*graphs, (0, 0))
    [change] = diff.scopes[0].changed[0].fields
    assert change.field == "attr value"
    assert change.before != change.after
    assert len(change.before) < 40
    assert diff.before.parameters == 1000


def test_differences_outside_nodes_count():
    before = build(lambda: tf.function(lambda x: -x, autograph=False)(placeholder()))
    after = v1.GraphDef.FromString(before.SerializeToString())
    after.versions.producer = 1
    after.library.function[0].ret["identity"] = "Neg:y:0"
    diff = diff_graphs(before, after, (0, 0))
    assert [[c.field for c in s.fields] for s in diff.scopes] == [["versions"], ["ret identity"]]
    assert diff.scopes[1].status == ScopeDiff.STATUS_CHANGED
    assert not diff.identical


def test_long_lists_are_cut_but_totals_stay_exact():
    diff = diff_graphs(sketch(a="A"), sketch(**{f"n{i}": "A" for i in range(5000)}), (0, 0))
    assert (diff.added_count, len(diff.scopes[0].added)) == (5000, 2000)


def test_inspection_tells_results_from_the_saver():
    def model():
        with tf.device("/cpu:0"):
            weights = v1.get_variable("w", [3, 4], use_resource=False)
        tf.matmul(placeholder(shape=(None, 3)), weights, name="y")
        v1.train.Saver()

    graph_def = build(model)
    graph_def.node.add(name="odd", op="Odd", input=["y"])
    inspection = engine.inspect({"m": graph_def.SerializeToString()})
    first = inspection.inputs[0]
    assert (first.name, first.dtype, first.shape) == ("x", "float32", "[?,3]")
    assert [tensor.name for tensor in inspection.likely_outputs] == ["odd"]
    assert inspection.largest_weights[0].shape == "[3,4]"
    assert inspection.devices[0].name == "/device:CPU:0"
    assert inspection.unknown_ops == ["Odd"]
