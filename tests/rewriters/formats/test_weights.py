"""Large tensors stay out of line, and nothing that a caller sees shows it."""

import gzip
import hashlib
import pickle

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from graphwright import InvalidInputError
from graphwright_protos.v1.rewriter_pb2 import Form
from graphwright_rewriters import engine, formats
from graphwright_rewriters.formats.state.checkpoint import read_checkpoint
from graphwright_rewriters.graph.edits import add_node
from graphwright_rewriters.graph.importer import load_graph
from graphwright_rewriters.graph.values import spelled_out, weight_of, write_constant
from graphwright_rewriters.graph.weights import MIN_WEIGHT_BYTES, Weight, Weights
from graphwright_rewriters.options import Options
from graphwright_rewriters.support import buffers
from tests.support.graphs import build, nodes, of_x, parse, refused, run, v1, write_checkpoint

FLOAT = tf.float32.as_datatype_enum
KERNEL = np.random.default_rng(0).normal(size=(4, MIN_WEIGHT_BYTES // 16)).astype(np.float32)
# A varint, and a group that holds a string.
UNKNOWN_FIELDS = b"\xf8\x01\x07\xf3\x01\x0a\x01a\xf4\x01"

# The length of a tensor, and the one byte in which it may differ from another.
CONTENTS = st.tuples(
    st.sampled_from([0, 35, MIN_WEIGHT_BYTES - 1, MIN_WEIGHT_BYTES, 1 << 21]), st.binary(max_size=1)
)
NODES = st.lists(
    st.tuples(
        st.sampled_from(["Const", "Const", "Other"]),
        st.sampled_from(["value", "value", "other"]),
        CONTENTS,
        st.sampled_from([b"", UNKNOWN_FIELDS]),
    ),
    min_size=1,
    max_size=4,
)


def fill(stored, described):
    for number, (op, key, (size, last), unknown) in enumerate(described):
        node = stored.add(name=f"n{number}", op=op)
        node.attr[key].tensor.tensor_content = bytes(size) + last
        for message in (node, node.attr[key].tensor):
            message.MergeFromString(unknown)


def product(kernel=KERNEL):
    return of_x(lambda x: x @ tf.constant(kernel, name="w"))


def rewritten(content, pipeline="", **options):
    options = Options(pipeline=pipeline, verify="off", **options)
    [result] = engine.rewrite({"m": content}, options)[0].values()
    return bytes(result)


@settings(max_examples=25)
@given(NODES, NODES, st.sampled_from(["GraphDef", "MetaGraph", "SavedModel"]))
def test_reading_and_writing_give_the_bytes_that_protobuf_does(top, body, kind):
    saved = SavedModel(saved_model_schema_version=1, meta_graphs=[{"meta_info_def": {}}])
    meta = saved.meta_graphs[0]
    meta.meta_info_def.tags.append("serve")
    fill(meta.graph_def.node, top)
    fill(meta.graph_def.library.function.add(signature={"name": "f"}).node_def, body)
    message = {"GraphDef": meta.graph_def, "MetaGraph": meta, "SavedModel": saved}[kind]
    model = formats.load({"m": message.SerializeToString()})
    large = {
        bytes(size) + last
        for op, key, (size, last), _ in (*top, *body)
        if (op, key) == ("Const", "value") and size + len(last) >= MIN_WEIGHT_BYTES
    }
    assert kind in model.description
    assert len(model.weights) == len(large)
    saved_again = model.save(Form.FORM_UNSPECIFIED)["m"]
    assert bytes(saved_again) == message.SerializeToString(deterministic=True)


def test_a_damaged_file_is_refused_just_where_protobuf_refuses_it():
    whole, rng = product().SerializeToString(), np.random.default_rng(0)
    start = whole.index(KERNEL.tobytes())
    outcomes = set()
    for place in rng.integers(start - 60, start, 200):
        damaged = whole[:place] + rng.bytes(1) + whole[place + 1 :]
        try:
            expected = v1.GraphDef.FromString(damaged).SerializeToString(deterministic=True)
        except DecodeError:
            expected = None
        try:
            assert formats.load({"m": damaged}).save(Form.FORM_BINARY) == {"m": expected}
        except InvalidInputError:
            assert expected is None
        outcomes.add(expected is None)
    assert outcomes == {False, True}
    with refused("MALFORMED_MODEL", "m: .* cut short"):
        formats.load({"m": whole[: start + 1000]})


def test_a_file_of_many_small_nodes_is_left_to_protobuf():
    graph_def = product()
    graph_def.node.extend(v1.NodeDef(name=f"n{i}", op="NoOp") for i in range(1000))
    assert not formats.load({"m": graph_def.SerializeToString()}).weights


def test_a_file_cannot_name_a_weight():
    leaked = nodes(formats.load({"m": product().SerializeToString()}).graph_def)["w"]
    graph_def = product()
    graph_def.node.add().CopyFrom(leaked)
    graph_def.node[-1].name = "forged"
    assert len(leaked.attr["value"].tensor.tensor_content) < 100
    assert v1.GraphDef.FromString(rewritten(graph_def.SerializeToString())) == graph_def


def test_every_form_holds_the_weights():
    graph_def = product()
    content = graph_def.SerializeToString(deterministic=True)
    assert parse(rewritten(content, form=Form.FORM_TEXT).decode()) == graph_def
    assert gzip.decompress(rewritten(content, form=Form.FORM_BINARY_GZIP)) == content
    program = rewritten(content, "lower_to_corert", form=Form.FORM_MLIR)
    assert KERNEL.tobytes().hex().encode() in program.lower()


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16, tf.bfloat16, tf.complex64])
def test_a_folded_weight_is_written_as_tensorflow_would(dtype):
    value = tf.cast(np.tile(KERNEL, (2, 1)), dtype).numpy()
    with load_graph(v1.GraphDef(), weights := Weights()) as graph:
        write_constant(node := add_node(graph.main, "Const", "w"), value, dtype.as_datatype_enum)
        assert np.shares_memory(spelled_out(node, 0), value) == (dtype != tf.complex64)
        assert weights.resolved(node.attr("value")) == tf.make_tensor_proto(value)


def test_a_graph_without_a_store_stays_whole():
    with load_graph(graph_def := v1.GraphDef()) as graph:
        write_constant(add_node(graph.main, "Const", "w"), KERNEL, FLOAT)
    np.testing.assert_array_equal(run(graph_def, "w:0"), KERNEL)


def test_weights_have_one_handle_if_their_bits_and_only_those_are_equal():
    zeros = np.zeros_like(KERNEL)
    signed = zeros.copy()
    signed[-1, -1] = -0.0
    inline = build(lambda: tf.constant(zeros, name="inline"))
    with load_graph(inline, Weights()) as graph:
        for name, value in {"a": zeros, "b": zeros.copy(), "signed": signed}.items():
            write_constant(add_node(graph.main, "Const", name), value, FLOAT)
        first = graph.main.get("a")
        assert weight_of(first) and not weight_of(graph.main.get("inline"))
        assert [node.name for node in graph.main if weight_of(node) is weight_of(first)] == [
            "a",
            "b",
        ]


def test_the_diff_of_two_files_reads_their_weights():
    other = KERNEL.copy()
    other[-1, -1] += 1
    before, changed = ({"m": product(kernel).SerializeToString()} for kernel in (KERNEL, other))
    assert engine.diff(before, before).identical
    assert engine.diff(before, {"m": rewritten(before["m"], form=Form.FORM_TEXT)}).identical
    [field] = engine.diff(before, changed).scopes[0].changed[0].fields
    value = nodes(product(other))["w"].attr["value"].SerializeToString()
    assert field.after == f"{len(value):,} bytes #{hashlib.sha256(value).hexdigest()[:8]}"


def test_made_weights_survive_pickling():
    weights = Weights()
    handles = [weights.add(Weight.of_array(np.tile(KERNEL, 16) * n)) for n in (1, 2)]
    second = pickle.loads(pickle.dumps(weights)).get(handles[1])
    assert second.view() == (np.tile(KERNEL, 16) * 2).tobytes()


def restored_from(folder, values):
    def model():
        for name, value in values.items():
            v1.get_variable(name, value.shape, value.dtype)

    files = {f"checkpoint/{path.name}": buffers.open_file(path) for path in folder.iterdir()}
    loaded = formats.load({"m": build(model).SerializeToString(), **files})
    with loaded.open() as graph:
        return read_checkpoint(graph, loaded)


def test_a_checkpoint_is_mapped_and_its_checksums_are_still_tested(tmp_path):
    # The odd byte leaves the others unaligned.
    values = {"a": np.ones(1, np.int8), "b": np.tile(KERNEL, 16), "c": np.tile(-KERNEL, 16)}
    write_checkpoint(tmp_path / "ckpt", values)
    found = restored_from(tmp_path, values).variables
    np.testing.assert_equal(found, values)
    assert isinstance(Weight.of_array(found["c"]).source, buffers.Buffer)
    del found
    [data] = tmp_path.glob("*.data-*")
    data.write_bytes(data.read_bytes()[:-1] + b"\x01")
    assert "Checksum" in restored_from(tmp_path, values).unreadable["c"]
