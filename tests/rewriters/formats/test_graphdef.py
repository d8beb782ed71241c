import gzip

import pytest
import tensorflow as tf
from google.protobuf import text_format

from graphwright import LimitError
from graphwright_protos.v1.rewriter_pb2 import Form
from graphwright_rewriters import engine
from graphwright_rewriters.options import Options
from graphwright_rewriters.support import limits
from tests.support import corpus
from tests.support.graphs import (
    build,
    parse,
    placeholder,
    refused,
    rewrite,
    rewrite_here,
    sketch,
    v1,
)

GRAPH = build(lambda: tf.add(placeholder(), [float("nan"), -0.0], name="y"))
BINARY = GRAPH.SerializeToString()
TEXT = text_format.MessageToString(GRAPH).encode()
UNKNOWN_FIELD = b"\xf8\x01\x07"


def read(content):
    content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    return v1.GraphDef.FromString(content) if b"\x12" in content else parse(content.decode())


def convert(content, form):
    files, _ = engine.rewrite({"m": content}, Options(pipeline="", form=form, verify="off"))
    return files["m"]


@pytest.mark.parametrize("path", corpus.models("graphdef", "pbtxt"))
def test_a_real_model_comes_back_equal_from_an_empty_pipeline(path):
    result = rewrite(path, "")
    assert read(result.model) == read(path.read_bytes())
    assert result.report.diff.identical


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbf" + TEXT,
        "# Modèle exporté\n".encode() + TEXT + b"# end",
        TEXT.replace(b"  ", b"\t").rstrip(),
    ],
    ids=["crlf", "byte order mark", "comments", "tabs"],
)
def test_text_as_editors_save_it_reads_like_clean_text(content):
    assert rewrite(content, "").model == TEXT


def test_forms_convert_into_each_other():
    assert convert(BINARY, Form.FORM_TEXT) == TEXT
    assert v1.GraphDef.FromString(convert(TEXT, Form.FORM_BINARY)) == GRAPH
    zipped = convert(BINARY, Form.FORM_TEXT_GZIP)
    assert gzip.decompress(zipped) == TEXT
    assert convert(zipped, Form.FORM_UNSPECIFIED) == zipped


def test_unknown_fields_survive_in_binary_and_are_never_dropped_for_text():
    assert convert(BINARY + UNKNOWN_FIELD, Form.FORM_BINARY).endswith(UNKNOWN_FIELD)
    with refused("INVALID_OPTION", "Ask for binary"):
        convert(BINARY + UNKNOWN_FIELD, Form.FORM_TEXT)


@pytest.mark.parametrize(
    ("content", "reason", "message"),
    [
        (b"", "EMPTY_MODEL", "is empty"),
        (b"\n# nothing\n", "EMPTY_MODEL", "no nodes"),
        (BINARY[:40], "MALFORMED_MODEL", "cut short"),
        (gzip.compress(BINARY)[:-9], "MALFORMED_MODEL", "gzip"),
        (b'node {\n name: "a"\n opp: "B" }', "MALFORMED_MODEL", 'line 3: .*"opp"'),
        (b'node {\n name: "caf\xe9" }', "MALFORMED_MODEL", "line 2 is not UTF-8"),
        (b"node { " + b'attr { key: "f" value { func { ' * 500, "MALFORMED_MODEL", "deep"),
        (TEXT.decode().encode("utf-16"), "UNSUPPORTED_FORMAT", "UTF-16"),
        (
            b"version https://git-lfs.github.com/spec/v1\nsize 5\n",
            "GIT_LFS_POINTER",
            "git lfs pull",
        ),
        (b"\x1c\0\0\0TFL3\0", "MALFORMED_MODEL", "a TFLite file that is cut short"),
        (b"\x08\x07\x3a\x00", "UNSUPPORTED_FORMAT", "not a GraphDef"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(content, reason, message):
    with refused(reason, message):
        rewrite(content, "")


@pytest.mark.parametrize(
    ("graph_def", "reason", "message"),
    [
        (parse('node { name: "a" op: "A" } ' * 2), "DUPLICATE_NAME", "'a'"),
        (sketch(input="A", b="B imput"), "MISSING_INPUT", "'b' reads 'imput'.*mean 'input'"),
        (sketch(b="B ^gone"), "MISSING_INPUT", "'b' reads '.gone'"),
        (sketch(a="Const", b="B a:1"), "MISSING_INPUT", "output 1 of 'a'"),
        (sketch(a="NoOp", b="B a"), "MISSING_INPUT", "output 0 of 'a'"),
        (sketch(a="A ^b", b="B a"), "ILLEGAL_CYCLE", "'a' needs 'b' needs 'a'"),
        (sketch(a="Merge b", b="B a"), "ILLEGAL_CYCLE", "'a' needs 'b'"),
        (sketch(a="A", b="B ^a a"), "INVALID_NODE", "after a control input"),
        (parse('node { name: "a" }'), "INVALID_NODE", "'a' needs both"),
        (
            parse("""library { function { signature { name: "f" }
                node_def { name: "a" op: "Const" }
                node_def { name: "b" op: "Neg" input: "a:wrong:0" } } }"""),
            "MISSING_INPUT",
            "'b@f' reads 'a:wrong:0'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_graph_is_refused(graph_def, reason, message):
    with refused(reason, message):
        rewrite(graph_def, "")


def test_a_function_may_call_one_that_is_listed_later():
    graph_def = parse("""library {
        function { signature { name: "f" output_arg { name: "y" type: DT_FLOAT } }
                   node_def { name: "n" op: "g" } ret { key: "y" value: "n:y:0" } }
        function { signature { name: "g" output_arg { name: "y" type: DT_FLOAT } }
                   node_def { name: "c" op: "Const" } ret { key: "y" value: "c:output:0" } } }""")
    assert rewrite(graph_def, "").model == graph_def


def test_a_gzip_bomb_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROTO_BYTES", 1 << 20)
    with pytest.raises(LimitError, match="unpacks"):
        rewrite_here(gzip.compress(bytes(4 << 20)), "")
