import json
import os
import subprocess
import sys

import pytest
import tensorflow as tf

import graphwright
from graphwright.rewriting import PatternPass, check_pass, op
from tests.support.graphs import EQUIVALENT, of_x, ops, refused, run
from tests.support.plugins import EXAMPLE, write_plugin
from tests.support.servers import server_process

TWICE = of_x(lambda x: tf.negative(tf.negative(x), name="twice"))
LEAKY = of_x(lambda x: tf.maximum(x, 0.25 * x))


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "in" / "m.pb").parent.mkdir()
    path.write_bytes(TWICE.SerializeToString())
    return path


def test_a_files_pass_gets_the_diff_the_verdict_and_help(tmp_path, cli, model):
    plugin = write_plugin(tmp_path, "return match.x")
    plugin.write_bytes(b"\xef\xbb\xbf" + plugin.read_bytes().replace(b"\n", b"\r\n"))
    result = graphwright.rewrite(TWICE, "mine", plugins=[plugin], explain="Neg")
    assert (ops(result.model), result.report.verification.verdict) == ({}, EQUIVALENT)
    assert run(result.model, "y:0", x=[[1, 2, 3, 4]]).tolist() == [[1, 2, 3, 4]]
    assert result.report.explanations[0].events[0].pass_name == "mine"
    assert (
        "A rule of my own. (From the plug-in mine é.py.)"
        in cli("passes", "mine", "--plugin", plugin)[1]
    )
    with refused("UNKNOWN_PASS", "mine"):
        graphwright.rewrite(TWICE, "mine")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("return build.op('Abs', match.x)", 1, "Pass at fault: mine"),
        (
            "return 1 / 0",
            3,
            "at 'twice', which is a fault in the plug-in mine é.py: "
            "ZeroDivisionError: division by zero (mine é.py, line 16)",
        ),
        ("raise SystemExit", 3, "The pass mine failed"),
        ("return 'text'", 3, "What the rule gave is of type str"),
        ("return build.op('Mul', match.x, 1.0)", 3, "An input of Mul is of type float"),
        ("return build.op('LeakyRelu', match.x, alfa=1.0)", 3, "Did you mean 'alpha'?"),
        ("return build.op('Mul', match.x, build.constant(1))", 3, "TensorFlow refuses the result"),
        (
            "return build.op('Neg', build.op('Neg', build.op('Neg', build.op('Neg', match.x))))",
            3,
            "it still matches what it has made",
        ),
        ("return match.root.uses and type(match.x)(match.root)", 3, "The pass mine"),
        ("return (", 2, "The plug-in mine é.py does not load: '(' was never closed"),
    ],
)
def test_a_bad_rule_is_blamed(tmp_path, cli, model, body, status, words):
    flags = ["-p", "prune mine inference", "--plugin", write_plugin(tmp_path, body)]
    code, printed = cli("rewrite", model, "-o", tmp_path / "o.pb", *flags)
    assert (code, words in printed, "Traceback" in printed) == (status, True, False), printed
    assert not (tmp_path / "o.pb").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"name": "prune"}, "'prune' is taken"),
        ({"name": "fold_batch_norms"}, "is taken"),
        ({"pattern": '"Neg"'}, "needs a `pattern`"),
        ({"pattern": "missing"}, r"NameError.*line 9"),
    ],
)
def test_a_bad_definition_is_named(tmp_path, changes, words):
    with refused("INVALID_PLUGIN", words):
        graphwright.rewrite(TWICE, "", plugins=[write_plugin(tmp_path, "pass", **changes)])


def test_the_first_node_is_that_of_the_pass_at_fault(tmp_path):
    before = of_x(lambda x: tf.sin(x, name="wrong") + x)
    plugins = [write_plugin(tmp_path, "return build.op('Cos', match.x)", 'op("Sin", "x")')]
    with pytest.raises(graphwright.ModelsDifferError) as caught:
        graphwright.rewrite(before, "mine obfuscate_names", plugins=plugins)
    assert caught.value.verification.difference.first_node == "wrong"


def test_an_op_for_another_runtime_is_written_and_not_verified(tmp_path):
    plugins = [write_plugin(tmp_path, "return build.op('Twice', match.x)")]
    result = graphwright.rewrite(TWICE, "mine", plugins=plugins)
    assert (ops(result.model), "lacks" in result.report.verification.reason) == ({"Twice": 1}, True)
    called = of_x(tf.function(lambda x: tf.negative(-x), autograph=False))
    result = graphwright.rewrite(called, "mine", plugins=plugins)
    assert "Twice is not known" in result.report.passes[0].declined[0].reason


def test_a_fault_in_making_the_pass_is_the_plug_ins(tmp_path):
    plugin = write_plugin(tmp_path, "pass\n    def __post_init__(self): self.missing")
    with refused("INVALID_PLUGIN", "cannot make mine: AttributeError"):
        graphwright.rewrite(TWICE, "mine", plugins=[plugin])


def test_a_failing_plug_in_is_skipped_with_ignore_errors(tmp_path):
    plugin = write_plugin(tmp_path, "return 1 / 0")
    result = graphwright.rewrite(TWICE, "mine(ignore_errors=true) prune", plugins=[plugin])
    assert (result.report.pipeline, "ZeroDivision" in result.report.warnings[0]) == ("prune", True)


def test_a_request_cannot_load_one(tmp_path, cli, model, server):
    flags = ["-p", "mine", "--plugin", write_plugin(tmp_path, "pass"), "--server", server]
    status, printed = cli("rewrite", model, "-o", tmp_path / "o.pb", *flags)
    assert (status, "serve --plugin" in printed) == (2, True)


def test_a_batch_redoes_its_models_when_a_plug_in_changes(tmp_path, cli, model):
    def digest_after(body):
        flags = ["-p", "mine", "--plugin", write_plugin(tmp_path, body), "--workers", 1]
        assert cli("batch", model.parent, "-o", tmp_path / "out", *flags)[0] == 0
        return json.loads((tmp_path / "out/graphwright-manifest.jsonl").read_text())["digest"]

    first = digest_after("return None")
    assert digest_after("return None") == first
    assert (tmp_path / "out/m.pb").read_bytes().count(b"twice") == 2
    assert digest_after("return match.x") != first
    assert b"Neg" not in (tmp_path / "out/m.pb").read_bytes()


@pytest.mark.very_slow
def test_a_file_reaches_dasks_workers(tmp_path, cli, model):
    flags = ["-p", "mine", "--plugin", write_plugin(tmp_path, "return match.x"), "--dask", "local"]
    status, printed = cli("batch", model.parent, "-o", tmp_path / "out", *flags, "--workers", 1)
    assert (status, b"Neg" in (tmp_path / "out/m.pb").read_bytes()) == (0, False), printed


@pytest.mark.slow
def test_the_example_installs_with_pip_and_runs_through_a_server(tmp_path):
    site = tmp_path / "site"
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *flags, EXAMPLE], check=True)
    (broken := site / "broken-1.dist-info").mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text("[graphwright.passes]\nbroken = nowhere:Pass\n")
    (site / "nowhere").mkdir()
    (site / "nowhere/.#rule.py").symlink_to("an editor's lock")
    plugin = write_plugin(tmp_path, "return match.x")
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    with (
        server_process("--plugin", plugin, PYTHONPATH=path) as running,
        graphwright.Client(running.address) as client,
    ):
        result = client.rewrite(LEAKY, "use_leaky_relu", verify="require")
        assert ops(result.model) == {"LeakyRelu": 1}
        assert run(result.model, "y:0", x=[[-4, 0, 1, 2]]).tolist() == [[-1, 0, 1, 2]]
        assert ops(client.rewrite(TWICE, "mine").model) == {}
        listing = client.passes()
        origins = {info.plugin for info in listing.passes}
        assert origins == {"", "graphwright-leaky-relu 1.0", "mine é.py"}
        assert "broken 1 does not load" in listing.warnings[0]


@pytest.mark.slow
def test_the_examples_own_tests_pass():
    command = [
        sys.executable,
        "-B",
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-c",
        os.devnull,
        ".",
    ]
    done = subprocess.run(command, cwd=EXAMPLE, capture_output=True, text=True)
    assert "5 passed" in done.stdout, done.stdout


def test_the_manual_shows_the_example():
    page = (EXAMPLE.parent.parent / "docs/plugins.md").read_text(encoding="utf-8")
    rule = (EXAMPLE / "use_leaky_relu.py").read_text(encoding="utf-8")
    assert rule[rule.index("# `Mul`") :] in page


class Wrong(PatternPass):
    name, pattern = "wrong", op("Neg", "x")

    def rewrite(self, match, build):
        return match.x if match.root.name == "twice" else None


def test_the_testing_helper_can_fail():
    with pytest.raises(graphwright.ModelsDifferError, match="wrong"):
        check_pass(Wrong(), TWICE)
    with pytest.raises(AssertionError, match="did not fire"):
        check_pass(Wrong(), LEAKY)
    with pytest.raises(AssertionError, match="was to decline"):
        check_pass(Wrong(), LEAKY, declines="anything")
