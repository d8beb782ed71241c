import pytest
import tensorflow as tf

from graphwright_rewriters.graph import Tensor, Use, edits
from graphwright_rewriters.graph.devices import Device, parse_device
from graphwright_rewriters.graph.exporter import store_graph
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.graph.walk import topological_order
from tests.support.graphs import build, nodes, parse, placeholder, rewrite, run, sketch


def test_an_edit_updates_both_ends_and_leaves_other_spellings_alone():
    graph = load_graph(sketch(a="Odd", b="Odd", c="Odd a:0 a:1 ^b", d="Odd a:0"))
    a, b, c, d = graph.main
    edits.set_input(Use(c, 0), Tensor(b, 2))
    edits.remove_control(c, b)
    edits.add_control(c, d)
    assert list(a.uses) == [Use(c, 1), Use(d, 0)]
    assert Tensor(b, 2).uses == [Use(c, 0)]
    assert (list(b.control_users), list(d.control_users)) == ([], [c])
    assert store_graph(graph) == sketch(a="Odd", b="Odd", c="Odd b:2 a:1 ^d", d="Odd a:0")


def test_each_port_of_a_wide_node_knows_its_uses_through_edits():
    graph = load_graph(sketch(a="Odd", **{f"r{n}": f"Odd a:{n // 2}" for n in range(100)}))
    a, *readers = graph.main
    assert Tensor(a, 3).uses == [Use(readers[6], 0), Use(readers[7], 0)]
    edits.set_input(Use(readers[0], 0), Tensor(a, 3))
    edits.remove_node(readers[6])
    added = edits.add_node(graph.main, "Odd", "added", [Tensor(a, 60), Tensor(a, 3)])
    assert Tensor(a, 3).uses == [Use(readers[7], 0), Use(readers[0], 0), Use(added, 1)]
    assert (Tensor(a, 0).uses, Tensor(a, 61).uses) == ([Use(readers[1], 0)], [])


def test_removing_keeps_the_order_and_never_reuses_a_name():
    graph = load_graph(sketch(a="Odd", b="Odd a", c="Odd a", d="Odd c"))
    edits.remove_node(graph.main.get("b"))
    edits.add_node(graph.main, "Odd", "b", [Tensor(graph.main.get("d"))])
    assert store_graph(graph) == sketch(a="Odd", c="Odd a", d="Odd c", b_1="Odd d")


def test_reading_an_attribute_gives_the_default_and_changes_nothing():
    graph_def = sketch(a="Odd", product="MatMul a a")
    node = load_graph(graph_def).main.get("product")
    assert (node.attr("transpose_a"), node.attr("absent", 7)) == (False, 7)
    assert node.output_dtypes is None
    assert not node.proto.attr


def test_ports_in_a_function_body_are_numbered_as_at_the_top_level():
    @tf.function(autograph=False)
    def body(x):
        values, indices = tf.math.top_k(x, name="top")
        return values, indices, tf.split(x, 2, name="halves")[1]

    graph_def = build(lambda: tf.identity_n(list(body(placeholder())), name="out"))
    graph = load_graph(graph_def)
    [function] = graph.functions.values()
    top, halves = function.get("top"), function.get("halves")
    sources = [tensor.node.inputs[0] for tensor in function.results.inputs]
    assert sources == [Tensor(top, 0), Tensor(top, 1), Tensor(halves, 1)]
    assert [tensor.dtype for tensor in sources] == [tf.float32, tf.int32, tf.float32]

    edits.set_inputs(function.results, [Tensor(halves, 0), Tensor(top, 1), Tensor(top, 0)])
    assert run(store_graph(graph), ["out:0", "out:1", "out:2"], x=[3, 5]) == [[3], [1], [5]]


def test_an_unknown_op_in_a_function_keeps_the_names_of_its_outputs():
    graph = load_graph(
        parse("""library { function {
            signature { name: "f" output_arg { name: "y" type: DT_FLOAT } }
            node_def { name: "odd" op: "Odd" }
            node_def { name: "use" op: "Odd" input: "odd:left:0" input: "odd:right:3" }
            ret { key: "y" value: "use:out:0" } } }""")
    )
    function = graph.functions["f"]
    use = function.get("use")
    edits.set_inputs(use, use.inputs[::-1])
    assert nodes(store_graph(graph).library.function[0])["use"].input == [
        "odd:right:3",
        "odd:left:0",
    ]


def test_order_follows_edges_but_not_a_loops_back_edge():
    graph = load_graph(sketch(next="NextIteration merge", merge="Merge enter next", enter="Odd"))
    assert [node.name for node in topological_order(graph.main)] == ["enter", "merge", "next"]


def test_a_chain_100_000_deep_is_rewritten():
    graph_def = build(lambda: tf.constant(1.0, name="n0"))
    for index in range(100_000, 0, -1):
        graph_def.node.add(name=f"n{index}", op="AddV2", input=[f"n{index - 1}", "n0"])
    diff = rewrite(graph_def, "prune clone_constants", outputs=["n99999"]).report.diff
    assert (diff.removed_count, diff.added_count, diff.changed_count) == (1, 99_999, 99_999)


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("", Device(None, None, None, None, None)),
        ("/job:ps/replica:0/task:2/device:GPU:1", Device("ps", 0, 2, "GPU", 1)),
        ("/cpu:0", Device(None, None, None, "CPU", 0)),
        ("/job:w/gpu:*", Device("w", None, None, "GPU", None)),
        ("TPU:3", Device(None, None, None, "TPU", 3)),
        ("/device:XLA_CPU", Device(None, None, None, "XLA_CPU", None)),
        ("/task:one", None),
        ("the big one", None),
    ],
)
def test_device_names(name, device):
    assert parse_device(name) == device
