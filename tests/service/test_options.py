"""An option is declared once, and each interface takes it and names it in its own way."""

import contextlib
import dataclasses
import inspect
import json
import pydoc
import re
import typing
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf

import graphwright
import graphwright_rewriters
from graphwright import Check, Client
from graphwright._client import keywords
from graphwright._client.spelling import as_flag, as_key, as_keyword, respell
from graphwright._transport.releases import mismatch
from graphwright._transport.wire import to_status
from graphwright_protos.v1 import rewriter_pb2 as messages
from graphwright_protos.v1 import rewriter_pb2_grpc
from graphwright_rewriters.options import Holds, Options, Samples, Shapes
from graphwright_rewriters.targets import Target
from tests.support.graphs import of_x, refused

MESSAGES = [
    getattr(messages, f"{call}Options") for call in ("Rewrite", "Verify", "Profile", "Tune")
]
UNUSUAL = {
    int: 3,
    float: 0.5,
    str: "prune",
    Sequence[str]: ("a", "b:1"),
    Shapes: {"x": (1, None)},
    Sequence[Shapes]: ({"x": (2,)}, {"x": ()}),
    Holds: {"training": "false"},
    Samples: (messages.Sample(name="real"),),
    Target: Target.parse("x86+xla"),
    messages.Form.ValueType: messages.FORM_TFLITE,
}
MODEL = of_x(lambda x: tf.tanh(tf.identity(x, name="inner"), name="y"))


def unusual(owner):
    """An instance in which no field has its default."""
    values, types = {}, typing.get_type_hints(owner)
    for field in dataclasses.fields(owner):
        kind = types[field.name]
        if kind is Check:
            values[field.name] = unusual(Check)
        elif kind in (bool, bool | None):
            values[field.name] = field.default is False
        elif typing.get_origin(kind) is typing.Literal:
            values[field.name] = typing.get_args(kind)[-1]
        else:
            values[field.name] = UNUSUAL.get(kind) or UNUSUAL[typing.get_args(kind)[0]]
    return owner(**values)


def carried_by(message):
    """The names of its options, with those of the messages that only group some."""
    for field in message.fields:
        is_group = field.name in ("choice", "timing", "measure")
        yield from carried_by(field.message_type) if is_group else [field.name]


def names_of(owner):
    return {field.name for field in dataclasses.fields(owner)}


def test_each_option_has_a_field_in_the_contract_and_the_reverse():
    assert {name for m in MESSAGES for name in carried_by(m.DESCRIPTOR)} == names_of(Options)
    assert set(carried_by(messages.CheckOptions.DESCRIPTOR)) == names_of(Check)


@pytest.mark.parametrize("kind", MESSAGES)
def test_each_option_survives_the_wire(kind):
    def received(options):
        return Options.from_message(kind.FromString(options.to_message(kind).SerializeToString()))

    sent = unusual(Options)
    carried = {name: getattr(sent, name) for name in carried_by(kind.DESCRIPTOR)}
    assert received(sent) == Options(**carried) and received(Options()) == Options()
    assert received(Options()).target.is_default
    assert not received(Options(target=Target.parse("portable"))).target.is_default


@pytest.mark.parametrize("name", ["rewrite", "verify", "profile", "tune"])
def test_python_shows_each_option_as_a_typed_keyword(name):
    here, there = getattr(graphwright, name), getattr(Client, name)
    for_checkers = typing.get_type_hints(getattr(keywords, f"{name.title()}Keywords"))
    for function in (here, there):
        parameters = inspect.signature(function).parameters.values()
        shown = {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}
        assert bool(shown.pop("plugins", None)) == (function is here) and shown == for_checkers
        assert "target: Where the model will run" in pydoc.render_doc(function)


def test_an_option_that_a_call_lacks_is_a_type_error(client):
    with pytest.raises(TypeError, match=r"verify\(\) got an unexpected keyword argument 'warm_up'"):
        graphwright.verify(MODEL, MODEL, warm_up=True)
    with pytest.raises(TypeError, match="'plugins'"):
        client.rewrite(MODEL, plugins=["mine.py"])
    with pytest.raises(TypeError, match="'outputs'"):
        graphwright.rewrite_function(outputs="y")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"verify": "maybe"}, "`verify` must be auto, require or off, not 'maybe'"),
        ({"outputs": 3}, "`outputs` must be a name or a list of names"),
        ({"target": "x87"}, "Did you mean 'x86'"),
        ({"check": {"rtol": 1}}, "must be a graphwright.Check"),
        ({"check": Check(rtol="low")}, r"Check\(rtol=...\)` must be a number"),
        ({"check": Check(max_memory_bytes=-1)}, "cannot be sent: .*-1"),
        ({"check": Check(shapes={"x": 3})}, "must be lists of sizes"),
    ],
)
def test_a_bad_value_is_refused_by_its_keyword(given, words):
    with refused("INVALID_OPTION", words):
        graphwright.rewrite(MODEL, **given)


def test_the_engine_names_no_flag():
    """But for those of XLA."""
    for path in Path(graphwright_rewriters.__file__).parent.rglob("*.py"):
        assert not re.findall(r"(?<![\w-])(?:--(?!xla_)[a-z][\w-]+|-[op] )", path.read_text()), path


@pytest.mark.parametrize(
    ("mention", "flag", "keyword", "key"),
    [
        ("`signatures`", "--signature", "`signatures`", "`signatures`"),
        ("`max_seconds`", "--seconds", "`seconds`", "`seconds`"),
        ("`check.max_seconds`", "--verify-seconds", "`Check(max_seconds=...)`", "`verify_seconds`"),
        ("`inputs=['a', 'b']`", "--inputs a,b", "`inputs=['a', 'b']`", "`inputs = ['a', 'b']`"),
        ("`pipeline='a b'`", "--pipeline 'a b'", "`pipeline='a b'`", "`pipeline = 'a b'`"),
        (
            "`check.shapes={'x': [1, None]}`",
            "--shape 'x=1,?'",
            "`Check(shapes={'x': [1, None]})`",
            "`shape = {'x' = [1, -1]}`",
        ),
        (
            "`check.max_memory_bytes=1048577`",
            "--verify-memory 2",
            "`Check(max_memory_bytes=1048577)`",
            "`verify_memory = 2`",
        ),
    ],
)
def test_each_interface_spells_an_option_in_its_own_way(mention, flag, keyword, key):
    text = (
        "The models' output \"it's `tags` \" isn't in 'a `tags` b' or x/`tags`.pb. Try {}, or `y`."
    )
    for spelling, word in (
        (as_flag, flag),
        (as_keyword, keyword),
        (as_key, f"{key} (in --config)"),
    ):
        assert respell(text.format(mention), spelling) == text.format(word)


def test_a_verdict_names_a_flag_a_keyword_or_a_key(cli, client, tmp_path):
    model, report = tmp_path / "in/m.pb", tmp_path / "report.json"
    model.parent.mkdir()
    model.write_bytes(
        of_x(lambda x: x * tf.strings.to_number(tf.io.read_file("f"))).SerializeToString()
    )
    assert "`inputs=['ReadFile']`" in client.rewrite(model, "").report.verification.reason
    _, printed = cli("rewrite", model, "-o", tmp_path / "o.pb", "-p", "", "--report", report)
    assert "--inputs ReadFile" in printed and "--inputs ReadFile" in report.read_text()
    _, printed = cli("batch", model.parent, "-o", tmp_path / "out", "-p", "", "--workers", 1)
    assert "`inputs = ['ReadFile']` (in --config)" in " ".join(printed.split())
    status, printed = cli("rewrite", model, "-o", tmp_path / "o.pb", "--outputs", "a `tags` b")
    assert (status, "'a `tags` b'" in printed) == (2, True)


def test_host_is_the_callers_machine_also_through_a_server(
    cli, client, server, tmp_path, monkeypatch
):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")  # The server was started without it.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert client.rewrite(MODEL, target="host+xla", verify="off").report.target == "portable+xla"
    model, report = tmp_path / "m.pb", tmp_path / "report.json"
    model.write_bytes(MODEL.SerializeToString())
    flags = "--target", "gpu", "--verify", "off", "--server", server, "--report", report
    assert cli("rewrite", model, "-o", tmp_path / "o.pb", *flags)[0] == 0
    assert json.loads(report.read_text())["target"] == "gpu"


@contextlib.contextmanager
def server_without_targets():
    """It answers as the release did whose `RewriteOptions` ended at the field 12."""

    class Servicer(rewriter_pb2_grpc.RewriterServicer):
        def Rewrite(self, request, context):  # noqa: N802
            unknown = [f.number for f, _ in request.options.ListFields() if f.number > 12]
            cause = f"lacks the field {unknown[0]} of RewriteOptions" if unknown else "took it"
            context.abort_with_status(to_status(mismatch(f"the server is 0.1.0, and {cause}")))

    server = grpc.server(ThreadPoolExecutor(1))
    rewriter_pb2_grpc.add_RewriterServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


def test_an_older_server_refuses_only_a_chosen_target_and_by_name():
    with server_without_targets() as address, Client(address) as client:
        with refused("RELEASE_MISMATCH", "took it"):
            client.rewrite(MODEL)
        with refused("RELEASE_MISMATCH", "is 0.1.0, and lacks the option `target`. Upgrade"):
            client.rewrite(MODEL, target="portable")


def test_a_batch_takes_each_option_of_rewrite_as_a_flag_and_a_key(
    cli, server, tmp_path, monkeypatch
):
    def flags_of(command):
        return set(re.findall(r"--[a-z][\w-]+", cli(command, "--help")[1]))

    monkeypatch.setenv("COLUMNS", "200")
    assert flags_of("rewrite") - flags_of("batch") == {"--save-difference", "--verbose"}
    monkeypatch.chdir(tmp_path)
    for name in ("in/a.pb", "in/b.pb", "config/c.toml"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(MODEL.SerializeToString())
    np.savez("real.npz", x=np.ones((1, 4)))
    Path("config/c.toml").write_text('["b.pb"]\ntarget = "gpu"\nverify = "off"\nexplain = "x"')
    flags = (
        "--target",
        "portable+xla",
        "--outputs",
        "inner",
        "--sample",
        "real.npz",
        "--explain",
        "y",
    )
    assert (
        cli("batch", "in", "-o", "out", *flags, "--config", "config/c.toml", "--server", server)[0]
        == 0
    )
    lines = Path("out/graphwright-manifest.jsonl").read_text().splitlines()
    reports = {entry["model"]: entry["report"] for entry in map(json.loads, lines)}
    a, b = reports["a.pb"], reports["b.pb"]
    assert (a["target"], b["target"]) == ("portable+xla", "gpu")
    assert a["interface"]["outputs"] == b["interface"]["outputs"] == ["inner"]
    assert a["verification"]["sample_trials"] and "trials" not in b["verification"]
    assert [r["explanations"][0]["node"] for r in (a, b)] == ["y", "x"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("outputs = 3", "'outputs' must be a name or a list"),
        ("rtol = -1", "'rtol' must be a number of at least 0"),
        ("verify_memory = 0.5", "whole number of MiB"),
        ("warm_up = 1", "'warm_up' must be true or false"),
        ('target = "arm"', "There is no target 'arm'"),
        ("sample = 'a'", "unknown key 'sample'"),
        ("tune = true\npipeline = ''", "neither 'pipeline' nor 'warm_up'"),
    ],
)
def test_a_bad_key_stops_a_batch_before_it_starts(cli, tmp_path, line, words):
    (config := tmp_path / "c.toml").write_text(f'["*"]\n{line}')
    status, printed = cli("batch", tmp_path / "in", "-o", tmp_path / "out", "--config", config)
    assert (status, "c.toml: in [*]" in printed, words in printed) == (2, True, True)
