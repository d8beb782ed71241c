"""The real gcsfs against a store on loopback, which also shows each state that a reader can see."""

import fsspec
import pytest

from graphwright import GraphwrightError, UnavailableError
from graphwright._files.disk import read_file
from graphwright._files.store_errors import store_errors
from graphwright._files.urls import PIECE_BYTES, place_of
from tests.support import saved_models
from tests.support.gcs import running_gcs
from tests.support.model_stores import counts, files_in, write


@pytest.fixture
def gcs(monkeypatch):
    # With these, gcsfs looks for neither credentials nor a metadata server.
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "true")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with running_gcs() as store:
        for scheme in ("gs", "gcs"):
            settings = {"token": "anon", "endpoint_url": store.endpoint}
            monkeypatch.setitem(fsspec.config.conf, scheme, settings)
        yield store


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed in (1, 2):
        weights = saved_models.matrix(4, 3, seed=seed)
        saved_models.save(folder / f"m/{seed}", lambda x, w: x @ w * 2, w=weights)
    return folder / "m"


def test_a_reader_sees_the_old_model_or_the_new_one_at_all_times(gcs, models, client):
    def loaded(state):
        return {n: c for n, c in state.items() if n.startswith(("out/saved_", "out/variables"))}

    client.rewrite(models / "1", "inference", output="gs://models/out")
    old = loaded(gcs.objects)
    assert all(loaded(state) == old for state in gcs.states if "out/saved_model.pb" in state)
    gcs.states.clear()
    gcs.objects["out/notes.txt"] = b"mine"
    for name in ("1", "2"):
        client.rewrite(models / name, "inference", output="gs://models/out")
    new = loaded(gcs.objects)
    assert new != old and all(loaded(state) in (old, new) for state in gcs.states)

    before = dict(gcs.objects)
    with pytest.raises(GraphwrightError, match="a reader could load a mix of two models"):
        client.rewrite(models / "1", "prune", output="gs://models/out")
    assert gcs.objects == before and before["out/notes.txt"] == b"mine"


def test_a_batch_runs_from_one_prefix_to_another(gcs, models, cli, server, tmp_path):
    gcs.objects |= {f"in/m/{name}": content for name, content in files_in(models).items()}
    gcs.objects["in/serve"] = b'model_config_list { config { base_path: "gcs://models/in/m/" } }'
    command = "batch", "gs://models/in", "-o", "gs://models/out", "-p", "inference"
    runs = [counts(cli(*command, "--server", server)[1]) for _ in range(2)]
    assert runs == [[2, 0, 0, 0], [2, 0, 0, 2]]
    assert b'"gs://models/out/m"' in gcs.objects["out/serve"]
    write(tmp_path, gcs.objects)
    x = saved_models.matrix(2, 4)
    saved_models.assert_serves_alike(models / "2", tmp_path / "out/m/2", x=x)


@pytest.mark.parametrize("sizes", [[5], [PIECE_BYTES, 5], [PIECE_BYTES] * 2])
def test_a_damaged_upload_never_replaces_an_object(gcs, sizes):
    pieces, place = [bytes(size) for size in sizes], place_of("gs://models/a")
    gcs.objects["a"], gcs.damages = b"earlier", lambda name: True
    with pytest.raises(GraphwrightError, match="damaged on the way") as caught:
        place.write(lambda: pieces)
    assert (gcs.objects, caught.value.reason) == ({"a": b"earlier"}, "STORE_UNAVAILABLE")
    gcs.damages = lambda name: False
    place.write(lambda: pieces)
    assert read_file(place) == b"".join(pieces)


@pytest.mark.parametrize(
    ("failure", "expected", "words"),
    [
        ((401, "Anonymous caller"), 2, "access is denied"),
        ((403, "Caller does not have storage.objects.get access"), 2, "access is denied"),
        ((403, "User Rate Limit Exceeded"), 3, "is throttling"),
        (None, 2, "no such object"),
    ],
)
def test_an_error_is_named_for_what_it_is(gcs, cli, server, failure, expected, words):
    gcs.failure = failure
    status, printed = cli("inspect", "gs://models/a/b.pb", "--server", server)
    assert (status, words in printed) == (expected, True), printed


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503])
def test_an_error_that_outlasts_the_retries_means_unavailable(gcs, status):
    """Through a request, gcsfs would first wait for half a minute."""
    from gcsfs.retry import validate_response

    with pytest.raises(UnavailableError), store_errors("read", "gs://models/a"):
        validate_response(status, b"Try again.", "a")


def test_a_missing_bucket_is_no_missing_object(gcs, cli, server):
    status, printed = cli("inspect", "gs://absent/a.pb", "--server", server)
    assert (status, "no such bucket" in printed) == (2, True), printed
