"""Batches and single commands on a real MinIO, through s3fs."""

import functools
import http.server
import itertools
import json
import subprocess
import sys
import threading

import numpy as np
import pytest
import s3fs
import tensorflow as tf

import graphwright
from graphwright._client.samples import read_samples
from graphwright._files.disk import read_file
from graphwright._files.urls import PIECE_BYTES, place_of
from tests.support import c_loader
from tests.support.graphs import build, normal, of_x, placeholder, run, v1, write_checkpoint
from tests.support.minio import needs_minio, running_minio
from tests.support.model_stores import (
    MANIFEST,
    VERSIONS,
    counts,
    files_in,
    serving_repository,
    write,
)
from tests.support.saved_models import in_python
from tests.support.servers import closed_port, wait_until

pytestmark = needs_minio

_numbers = itertools.count()
GRAPH = of_x(lambda x: tf.tanh(tf.identity(x))).SerializeToString()


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with running_minio(tmp_path_factory.mktemp("minio")) as running:
        yield running


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return serving_repository(tmp_path_factory.mktemp("original"))


@pytest.fixture
def log_in(minio, monkeypatch):
    def as_user(*user, **more):
        for name, value in (minio.environment(*user) | more).items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()

    return as_user


@pytest.fixture
def bucket(minio, log_in):
    log_in()
    minio.fs.mkdir(name := f"bucket-{next(_numbers)}")
    return name


@pytest.fixture
def batch(cli, server, bucket):
    return functools.partial(
        cli, "batch", f"s3://{bucket}/in", "-o", f"s3://{bucket}/out", "--server", server
    )


@pytest.mark.parametrize("way", ["locally", "by server", "on Dask"])
def test_a_repository_comes_out_ready_to_serve(minio, bucket, original, cli, server, tmp_path, way):
    markers = ["", "ranker/", "ranker/1/", "ranker/1/variables/", "ranker/1/assets/", "soon/1/"]
    minio.put(f"{bucket}/in", dict.fromkeys([*markers, "towers/7_$folder$"], b""))
    minio.put(f"{bucket}/in", files_in(original) | {"ranker/config.pbtxt": b'name: "ranker"'})
    flags = {"locally": [], "by server": ["--server", server], "on Dask": ["--dask", "local"]}[way]
    places = f"s3://{bucket}/in/", "-o", f"s3://{bucket}/out"
    status, printed = cli("batch", *places, "-p", "serving", "--workers", 1, *flags)
    assert (status, counts(printed), "Failed: towers/8" in printed) == (1, [3, 0, 1, 0], True)
    assert (printed.count("Failed: "), "Carried over 3 other files." in printed) == (1, True)

    found = minio.objects(f"{bucket}/out")
    assert found.pop("soon/1/") == b""
    write(tmp_path, found)
    models = sorted(
        str(p.parent.relative_to(tmp_path)) for p in tmp_path.glob("*/*/saved_model.pb")
    )
    assert models == list(VERSIONS) and not (tmp_path / "towers/8").exists()
    for name in ("models.config", "ranker/2/labels.txt"):
        assert found[name] == (original / name).read_bytes()
    x = normal(5, 4)
    for name in models:
        assert found[f"{name}/saved_model.pb"] != (original / name / "saved_model.pb").read_bytes()
        answer = c_loader.Loaded(tmp_path / name).run(
            "serving_default", {"x": tf.make_tensor_proto(x)}
        )
        np.testing.assert_allclose(answer["y"], in_python(original / name, x=x)["y"], atol=1e-5)


def test_no_name_is_a_pattern(minio, bucket, original, batch, cli, server):
    names = ("m1", "m[1]", "m?", "m*")
    for name in names:
        minio.put(f"{bucket}/in/{name}", files_in(original / "ranker/1"))
    assert batch("-p", "serving")[0] == 0
    before = minio.objects(f"{bucket}/out/m1")
    assert counts(batch("-p", "inference", "--exclude", "m1")[1]) == [3, 0, 0, 0]
    assert minio.objects(f"{bucket}/out/m1") == before != minio.objects(f"{bucket}/out/m[1]")

    minio.put(f"{bucket}/o1", {".graphwright-receipts/a.json": b"{}", MANIFEST: b"theirs"})
    command = "batch", f"s3://{bucket}/in", "-o", f"s3://{bucket}/o[1]", "--server", server
    assert [counts(cli(*command)[1]) for _ in range(2)] == [[4, 0, 0, 0], [4, 0, 0, 4]]
    assert len(minio.objects(f"{bucket}/o1")) == 2


def test_text_files_on_a_store_are_told_by_their_start(minio, bucket, batch):
    config = f'config {{ base_path: "s3://{bucket}/in/m" }}'.encode()
    graph = str(of_x(lambda x: x + np.arange(40_000, dtype="f")[:, None, None])).encode()
    others = {"models.config": config, "labels.pbtxt": b"item { id: 1 }", "empty.txt": b""}
    minio.put(f"{bucket}/in", others | {"m/graph.pbtxt": graph})
    status, printed = batch()
    assert (status, counts(printed)) == (0, [1, 0, 0, 0]), printed
    others["models.config"] = config.replace(b"/in/m", b"/out/m")
    assert others.items() <= minio.objects(f"{bucket}/out").items()


def test_a_name_never_stands_for_another_object(minio, bucket, cli, server, tmp_path):
    write(tmp_path, {"m?versionId=1.pb": GRAPH, "a::b.pb": GRAPH})
    minio.put(bucket, {"m": b"theirs"})
    status, printed = cli("batch", tmp_path, "-o", f"s3://{bucket}", "--server", server)
    assert (status, counts(printed), "Rename it" in printed) == (1, [1, 0, 1, 0], True)
    assert minio.objects(bucket)["m"] == b"theirs"
    assert cli("inspect", f"s3://{bucket}/a::b.pb", "--server", server)[0] == 0


def test_credentials_for_one_prefix_are_enough(minio, bucket, original, batch, log_in, cli, server):
    minio.put(f"{bucket}/in", files_in(original / "ranker") | {"README": b"text"})
    minio.put(f"{bucket}/secret", {"a.pb": GRAPH})
    minio.add_user(f"{bucket}-user", bucket, reads=["in"], writes=["out"])
    log_in(f"{bucket}-user")
    runs = [counts(batch("-p", name)[1]) for name in ("serving", "inference", "inference")]
    assert runs == [[2, 0, 0, 0], [2, 0, 0, 0], [2, 0, 0, 2]]
    url = f"s3://{bucket}"
    assert cli("rewrite", f"{url}/in/1", "-o", f"{url}/out/new", "--server", server)[0] == 0
    for arguments, failure in (
        (["batch", f"{url}/secret", "-o", f"{url}/out"], f"{url}/secret"),
        (["batch", f"{url}/in", "-o", f"{url}/secret"], f"{url}/secret"),
        (["inspect", f"{url}/secret/a.pb"], f"{url}/secret/a.pb"),
        (["rewrite", f"{url}/in/1", "-o", f"{url}/in/3.pb"], f"Cannot write {url}/in/3.pb"),
    ):
        status, printed = cli(*arguments, "--server", server)
        assert (status, failure in printed, "access is denied" in printed) == (2, True, True), (
            printed
        )


def test_a_missing_bucket_or_object_is_named_and_no_bucket_is_made(minio, bucket, cli, server):
    minio.put(f"{bucket}/in", {"a.pb": GRAPH})
    for arguments, words in (
        (
            ["batch", "s3://absent/in", "-o", f"s3://{bucket}"],
            "s3://absent/in: there is no such bucket",
        ),
        (["batch", f"s3://{bucket}/in", "-o", "s3://absent"], "no such bucket"),
        (["batch", f"s3://{bucket}/i", "-o", f"s3://{bucket}/o"], "/i: there is no such folder"),
        (["inspect", "s3://absent/a.pb"], "s3://absent/a.pb: there is no such bucket"),
        (["inspect", f"s3://{bucket}/b.pb"], "/b.pb: there is no such object"),
        (["inspect", "s3://"], "it names no bucket"),
        (["inspect", "s4://a/b.pb"], "Cannot open s4://a/b.pb"),
    ):
        status, printed = cli(*arguments, "--server", server)
        assert (status, words in printed) == (2, True), printed
    assert not minio.fs.exists("absent")


class _Throttling(http.server.BaseHTTPRequestHandler):
    """As S3 answers. MinIO makes a caller wait instead."""

    def do_GET(self):
        body = b"<Error><Code>SlowDown</Code><Message>Slow down.</Message></Error>"
        self.send_response(503)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *arguments):
        pass


def test_a_store_that_throttles_or_is_away_or_refuses_a_key_is_named(bucket, batch, log_in):
    with http.server.HTTPServer(("127.0.0.1", 0), _Throttling) as busy, closed_port() as nowhere:
        threading.Thread(target=busy.serve_forever, args=[0.05], daemon=True).start()
        for settings, expected, words in (
            ({"AWS_ENDPOINT_URL": f"http://127.0.0.1:{busy.server_port}"}, 3, "is throttling"),
            ({"AWS_ENDPOINT_URL": f"http://{nowhere}"}, 3, "is unreachable"),
            ({"AWS_SECRET_ACCESS_KEY": "wrong"}, 2, "access is denied"),
        ):
            log_in(**settings)
            status, printed = batch()
            assert (status, f"s3://{bucket}/in: " in printed, words in printed) == (
                expected,
                True,
                True,
            ), printed
        busy.shutdown()


def test_single_commands_take_urls(minio, bucket, original, cli, server, tmp_path):
    url, flags = f"s3://{bucket}/les modèles[1]", ("--server", server)
    np.savez(tmp_path / "x.npz", x=normal(1, 4))
    sample = {"day=1/x.npz": (tmp_path / "x.npz").read_bytes(), "m/variables/": b""}
    minio.put(url[5:], sample)
    minio.put(f"{url[5:]}/m", files_in(original / "ranker/2"))
    more = "-p", "inference", "--sample", f"{url}/day=1/x.npz", "--report", f"{url}/r.json"
    for _ in range(2):
        status, printed = cli("rewrite", f"{url}/m", "-o", f"{url}/out", *more, *flags)
        assert (status, f"Wrote {url}/out" in printed) == (0, True), printed
    assert json.loads(minio.fs.cat_file(f"{url}/r.json"))["verification"]["sample_trials"] == 1
    assert "serving_default" in cli("inspect", f"{url}/out/saved_model.pb", *flags)[1]
    assert cli("diff", f"{url}/m/", original / "ranker/2", *flags)[0] == 0
    assert cli("diff", f"{url}/m", f"{url}/out", *flags)[0] == 1
    assert cli("verify", f"{url}/m", f"{url}/out", *flags)[0] == 0
    assert cli("verify", original / "ranker/1", f"{url}/out", *flags)[0] == 1
    before = minio.objects(bucket)
    for taken in (f"{url}/m", f"{url}/m/inside", url, f"{url}/day=1"):
        assert cli("rewrite", f"{url}/m", "-o", taken, *flags)[0] == 2
    assert minio.objects(bucket) == before


def test_a_folder_in_a_store_is_a_sample(minio, bucket):
    images = {
        "b/2.png": b"22",
        "a/1 [é].png": b"1",
        "a/": b"",
        "a/._1.png": b"?",
        "Thumbs.db": b"?",
    }
    minio.put(f"{bucket}/photos", images)
    minio.put(f"{bucket}/photos too", {"3.png": b"333"})
    [sample] = read_samples([f"s3://{bucket}/photos/"])
    assert list(sample.strings[""].values) == [b"1", b"22"]


def test_assets_that_wait_in_a_folder_without_a_graph_stay(minio, bucket, original, cli, server):
    staged = {"assets.extra/requests": b"theirs", "assets/words.txt": b"theirs"}
    minio.put(f"{bucket}/out", staged | {"variables/variables.data-00001-of-00002": b"theirs"})
    flags = "-o", f"s3://{bucket}/out", "--server", server
    assert cli("rewrite", original / "ranker/1", *flags)[0] == 2
    minio.fs.rm_file(f"{bucket}/out/variables/variables.data-00001-of-00002")
    assert cli("rewrite", original / "ranker/1", *flags)[0] == 0
    found = minio.objects(f"{bucket}/out")
    assert staged.items() <= found.items() and "saved_model.pb" in found


def test_python_takes_urls_for_a_graph_and_its_checkpoint(minio, bucket, client, tmp_path):
    graph = build(lambda: tf.multiply(placeholder(), v1.Variable([1.0, 1.0], name="w"), name="y"))
    write_checkpoint(tmp_path / "ckpt/model-5", {"w": np.float32([2, 3])})
    minio.put(bucket, files_in(tmp_path) | {"g.pb": graph.SerializeToString()})
    url = f"s3://{bucket}"
    for call in (graphwright.rewrite, client.rewrite):
        call(
            f"{url}/g.pb", "inference", outputs="y", checkpoint=f"{url}/ckpt", output=f"{url}/f.pb"
        )
        frozen = v1.GraphDef.FromString(minio.fs.cat_file(f"{bucket}/f.pb"))
        assert run(frozen, "y:0", x=np.float32([1, 5])).tolist() == [2, 15]
        minio.fs.rm_file(f"{bucket}/f.pb")


def test_a_large_object_appears_whole_or_not_at_all(minio, bucket):
    def pieces(then=None):
        yield from (bytes([number]) * PIECE_BYTES for number in range(4))
        if then:
            raise then

    minio.put(bucket, {"big": b"earlier"})
    with pytest.raises(KeyboardInterrupt):
        place_of(f"s3://{bucket}/big").write(lambda: pieces(KeyboardInterrupt))
    assert minio.objects(bucket) == {"big": b"earlier"}
    place_of(f"s3://{bucket}/big").write(pieces)
    assert read_file(place_of(f"s3://{bucket}/big")) == b"".join(pieces())


def test_a_killed_store_shows_no_half_of_a_model_and_a_second_run_finishes(
    minio, bucket, original, batch, server
):
    # Many files make it likely that the store dies in the middle of a model.
    parts = files_in(original / "ranker/1") | {f"assets.extra/{n}": b"x" for n in range(25)}
    for number in range(6):
        minio.put(f"{bucket}/in/m/{number}", parts)

    def models():
        found = minio.objects(f"{bucket}/out/m")
        return [
            {name[2:]: content for name, content in found.items() if name[0] == graph[0]}
            for graph in found
            if graph.endswith("/saved_model.pb")
        ]

    def is_in_the_middle():
        names = minio.fs.find(f"{bucket}/out/m/2")
        return names and not any(name.endswith("saved_model.pb") for name in names)

    command = [sys.executable, "-m", "graphwright", *batch.args, "-p", "inference"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
        wait_until(is_in_the_middle, pause=0)
        minio.kill()
        try:
            complaint = driver.communicate(timeout=120)[1]
        finally:
            minio.start()
    assert (driver.returncode, "the store is unreachable" in complaint) == (3, True), complaint
    visible = models()

    status, printed = batch("-p", "inference")
    assert (status, counts(printed)[:3]) == (0, [6, 0, 0]) and counts(printed)[3] < 6
    whole = models()
    assert whole == [whole[0]] * 6
    assert len(visible) < 6 and all(model == whole[0] for model in visible)
    assert len(minio.objects(f"{bucket}/out")) == 6 * len(whole[0]) + 1
