import re

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import json_format

from graphwright_protos.v1.report_pb2 import Report
from tests.support import corpus
from tests.support.graphs import build, nodes, parse, placeholder, run, sketch, v1
from tests.support.saved_models import matrix, save
from tests.support.servers import closed_port


@pytest.fixture(params=["local", "server"])
def where(request):
    return [] if request.param == "local" else ["--server", request.getfixturevalue("server")]


@pytest.fixture
def model(tmp_path):
    def make():
        two = tf.constant(2.0, name="two")
        tf.add(placeholder() * two, two, name="y")
        tf.constant(0.0, name="unused")

    path = tmp_path / "mon modèle.data"
    path.write_bytes(build(make).SerializeToString())
    return path


def test_rewrite_writes_the_model_and_the_report(cli, where, model, tmp_path):
    out, report = tmp_path / "out.pbtxt", tmp_path / "report.json"
    flags = ["-p", "prune clone_constants", "--outputs", "y, x", "--report", report]
    status, printed = cli("rewrite", model, "-o", out, *flags, *where)
    assert status == 0
    assert "1 constant cloned" in printed and "Target: portable" in printed
    assert "1 node added, 1 removed, 1 changed" in printed
    assert "Verdict: equivalent" in printed
    assert "two/clone_0" in nodes(parse(out.read_text()))
    stored = json_format.Parse(report.read_text(), Report())
    assert (stored.format_version, stored.interface.outputs) == (1, ["y", "x"])
    assert [step.name for step in stored.passes] == ["prune", "clone_constants"]


def test_diff_exits_with_1_only_if_the_models_differ(cli, where, model, tmp_path):
    cli("rewrite", model, "-o", tmp_path / "out.pb", "--verify", "off")
    assert cli("diff", model, model, *where)[0] == 0
    status, printed = cli("diff", model, tmp_path / "out.pb", *where)
    assert status == 1
    assert "input 1: two -> two/clone_0" in printed


def test_verify_exits_by_its_verdict(cli, where, tmp_path):
    def save(name, result):
        def make():
            result(placeholder(), placeholder("training", (), tf.bool))

        (tmp_path / name).write_bytes(build(make).SerializeToString())
        return tmp_path / name

    a = save("a.pb", lambda x, flag: tf.where(flag, x / 2, x, name="y"))
    b = save("b.pb", lambda x, flag: tf.identity(x, name="y"))
    c = save("c.pb", lambda x, flag: tf.io.read_file("x", name="y"))
    status, printed = cli("verify", a, b, "--report", tmp_path / "r.json", *where)
    assert status == 1
    assert "training [] = True" in printed
    assert (
        json_format.Parse(
            (tmp_path / "r.json").read_text(), Report()
        ).verification.difference.output
        == "y"
    )
    np.savez(tmp_path / "real data.npz", x=[0.25, 4])
    flags = ["--hold", "training=False", "--sample", tmp_path / "real data.npz", "--shape", "x=2"]
    status, printed = cli("verify", a, b, *flags, *where)
    assert (status, "1 on real samples" in printed) == (0, True)
    assert cli("verify", c, c, "--outputs", "y", *where)[0] == 3

    out = tmp_path / "out.pb"
    assert cli("rewrite", c, "-o", out, "--verify", "require", *where)[0] == 3
    assert not out.exists()
    status, printed = cli("rewrite", c, "-o", out, *where)
    assert (status, "not verified" in printed, out.exists()) == (0, True, True)


def test_inspect_and_passes(cli, where, model):
    assert "binary GraphDef: 5 nodes" in cli("inspect", model, *where)[1]
    assert "training" in cli("passes", *where)[1]
    assert "max_elements" in cli("passes", "clone_constants", *where)[1]
    assert cli("passes", "nothing", *where)[0] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-p", "prunes"], "Did you mean 'prune'"),
        (["--outputs", "z"], "'z' is not in the graph"),
        (["--report", f"{__file__}/r.json"], "is not a folder"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(cli, where, model, tmp_path, flags, message):
    status, printed = cli("rewrite", model, "-o", tmp_path / "out.pb", *flags, *where)
    assert status == 2
    assert message in printed
    assert list(tmp_path.iterdir()) == [model]


def test_the_input_is_never_overwritten(cli, model, tmp_path):
    content = model.read_bytes()
    (tmp_path / "link.pb").symlink_to(model)
    assert cli("rewrite", tmp_path / "link.pb", "-o", model)[0] == 2
    assert model.read_bytes() == content


def test_a_missing_file_is_named(cli, tmp_path):
    status, printed = cli("inspect", tmp_path / "gone.pb")
    assert status == 2
    assert "gone.pb: No such file" in printed


def test_an_unreachable_server_exits_with_3(cli, model):
    with closed_port() as address:
        status, printed = cli("inspect", model, "--server", address)
    assert status == 3
    assert "graphwright serve" in printed


def test_a_port_in_use_is_refused(cli, server):
    status, printed = cli("serve", "--listen", server)
    assert status == 2
    assert "in use" in printed


def test_node_names_stay_text_in_the_terminal(cli, tmp_path):
    path = tmp_path / "m.pb"
    path.write_bytes(sketch(**{"[red]\x1b[2J": "Neg a", "a": "Odd"}).SerializeToString())
    assert r"[red]\x1b[2J" in cli("inspect", path)[1]


@corpus.needs_corpus
def test_a_real_face_detector_keeps_its_answers_through_a_server(cli, server, tmp_path):
    paths = [corpus.ROOT / "blaueck__tf-mtcnn/mtcnn.pb", tmp_path / "out.pb"]
    assert cli("rewrite", paths[0], "-o", paths[1], "--server", server)[0] == 0
    image = np.random.default_rng(0).uniform(0, 255, (64, 64, 3))
    feeds = {"input": image, "min_size": 20, "thresholds": [0, 0, 0], "factor": 0.7}
    before, after = (
        run(v1.GraphDef.FromString(path.read_bytes()), ["box:0", "prob:0", "landmarks:0"], **feeds)
        for path in paths
    )
    assert len(before[0]) > 0
    np.testing.assert_equal(after, before)


def test_a_report_leads_with_the_verdict_and_folds_what_is_dull(cli, server, tmp_path):
    model, out = save(tmp_path / "m", lambda x, w: x @ w, w=matrix(4, 4)), tmp_path / "out"
    command = "rewrite", model, "-o", out, "-p", "inference", "--server", server
    brief, verbose = cli(*command)[1], cli(*command, "--verbose")[1]
    assert brief.startswith("Verdict: equivalent") and brief.index("Diff: ") < brief.index("Before")
    assert ("1 variable frozen" in brief, "no change" in brief) == (True, False)
    assert re.search(r"^No change by .* more\. --verbose", brief, re.MULTILINE)
    assert re.search(r"^guard_fusions .* no change", verbose, re.MULTILINE)

    command = "diff", model, out, "--server", server
    brief, verbose = cli(*command)[1], cli(*command, "-v")[1]
    assert brief.startswith("Diff: ") and "(removed)" not in brief
    assert f"\n{verbose.count('(removed)')} functions removed: " in brief
