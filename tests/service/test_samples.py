"""Samples as people have them. What was fed is read back from the warm-up file, or a difference."""

import base64
import gzip
import json
import pickle
import shutil

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check
from tests.support.graphs import DIFFERENT, EQUIVALENT, build, of_x, placeholder, refused, rewrite
from tests.support.samples import requests, written
from tests.support.saved_models import matrix, save, save_v1
from tests.support.warm_up import Log, predict, requests_in, with_file

X = matrix(2, 4)


def example(row):
    found = tf.train.Example()
    found.features.feature["x"].float_list.value.extend(row)
    return found.SerializeToString()


EXAMPLES = [example(row) for row in X]


def records(path, values, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for value in values:
            writer.write(value)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def make():
        text, rows = (placeholder(name, (None,), tf.string) for name in ("text", "rows"))
        clip = placeholder("clip", (), tf.string)
        x, ids = placeholder("x", (None, 4)), placeholder("ids", (None,), tf.int64)
        parsed = tf.io.parse_example(rows, {"x": tf.io.FixedLenFeature([4], tf.float32)})["x"]
        return {
            "serving_default": ({"text": text}, {"y": tf.strings.length(text)}),
            "parse": ({"inputs": rows}, {"outputs": tf.reduce_sum(parsed, 1)}),
            "one": ({"clip": clip}, {"y": tf.strings.length(clip)}),
            "numbers": ({"x": x, "ids": ids}, {"y": x * 2, "z": tf.gather(matrix(9), ids)}),
        }

    return save_v1(tmp_path_factory.mktemp("samples") / "model", make)


def fed(model, folder, *samples):
    return requests(model, folder, samples)


def test_each_named_file_joins_the_others_and_a_second_starts_the_next(model, tmp_path):
    for name, value in {"a": X, "b": -X, "i": [1, 2], "j": [3, 4]}.items():
        np.save(tmp_path / name, value)
    a, b, i, j = (tmp_path / f"{name}.npy" for name in "abij")
    first = "numbers", {"x": X.tolist(), "ids": [1, 2]}
    second = "numbers", {"x": (-X).tolist(), "ids": [3, 4]}
    given = f"x={a}", f"x={b}", f"ids={i}", f"ids={j}", {"x": a, "ids": [1, 2]}
    assert fed(model, tmp_path, *given) == [first, second, first]


def test_the_command_feeds_named_files_together(cli, tmp_path):
    for name, bonus in (("a", 0.0), ("b", 1.0)):

        def make(bonus=bonus):
            x, z = placeholder("x", (), tf.int32), placeholder("z", (), tf.int32)
            is_pair = tf.equal(x * 7 + z, 7_123_457)
            tf.add(tf.cast(x % 7, tf.float32), bonus * tf.cast(is_pair, tf.float32))

        written(tmp_path / f"{name}.pb", build(make).SerializeToString())
    np.save(tmp_path / "x", 1_000_003)
    np.save(tmp_path / "z", 123_436)
    flags = [f"--sample={name}={tmp_path / name}.npy" for name in "xz"]
    status, printed = cli("verify", tmp_path / "a.pb", tmp_path / "b.pb", *flags)
    assert status == 1 and "x.npy with z.npy" in printed


def test_a_batch_feeds_named_files_together(model, cli, tmp_path):
    shutil.copytree(model, tmp_path / "store/m/1")
    np.save(tmp_path / "x", X)
    np.save(tmp_path / "i", [1, 2])
    config = written(tmp_path / "c.toml", '[m]\nsamples = ["x=x.npy", "ids=i.npy"]\nwarm_up = true')
    flags = "--config", config, "--workers", 1, "--verify", "off"
    assert cli("batch", tmp_path / "store", "-o", tmp_path / "out", *flags)[0] == 0
    [(key, inputs)] = requests_in(tmp_path / "out/m/1")
    assert (key, sorted(inputs)) == ("numbers", ["ids", "x"])


def test_named_files_for_two_signatures_each_reach_their_own(model, tmp_path):
    given = [f"{name}={written(tmp_path / name, name.upper())}" for name in ("text", "clip")]
    expected = [("serving_default", {"text": [b"TEXT"]}), ("one", {"clip": b"CLIP"})]
    assert fed(model, tmp_path, *given) == expected
    assert graphwright.verify(model, model, check=Check(samples=given)).sample_trials == 2


def test_records_go_where_they_are_parsed_and_fill_their_input(model, tmp_path):
    files = [records(tmp_path / f"rows{kind}", EXAMPLES, kind) for kind in ("", "GZIP", "ZLIB")]
    words = records(tmp_path / "words", [b"good", b"bad\0"])
    assert fed(model, tmp_path, *files, words, f"clip={words}") == [
        ("serving_default", {"text": [b"good", b"bad\0"]}),
        ("one", {"clip": b"good"}),
        ("one", {"clip": b"bad\0"}),
        *[("parse", {"inputs": EXAMPLES})] * 3,
    ]


def test_a_warm_up_file_gives_each_of_its_requests_once(model, tmp_path):
    regress = {"model_spec": {"signature_name": "parse"}, "input": {"example_list": {}}}
    regress["input"]["example_list"]["examples"] = EXAMPLES
    logs = predict(text=["a"]), predict("numbers", x=X, ids=np.int64([1, 8]))
    file = with_file(tmp_path, *logs, *logs, Log(regress={"request": regress}))
    assert fed(model, tmp_path, file / "assets.extra/tf_serving_warmup_requests") == [
        ("serving_default", {"text": [b"a"]}),
        ("numbers", {"x": X.tolist(), "ids": [1, 8]}),
        ("parse", {"inputs": EXAMPLES}),
    ]


def test_rest_requests_are_read_as_the_server_reads_them(model, tmp_path):
    b64 = {"b64": base64.b64encode(b"\xff\0").decode()}
    rows = [{"x": [1, 2.5, float("inf"), 0], "ids": 3}]
    bodies = [
        (json.dumps({"instances": ["café", b64]}, ensure_ascii=False), "utf-8-sig"),
        (json.dumps({"inputs": {"text": ["a"]}}, indent=2).replace("\n", "\r\n"), "utf-16"),
        (json.dumps({"signature_name": "numbers", "instances": rows}), "utf-8"),
        (json.dumps({"signature_name": "one", "inputs": b64}), "utf-8"),
        (json.dumps({"signature_name": "parse", "examples": [{"x": X[0].tolist()}]}), "utf-8"),
    ]
    files = [written(tmp_path / f"{n}.txt", t.encode(e)) for n, (t, e) in enumerate(bodies)]
    assert fed(model, tmp_path, *files) == [
        ("serving_default", {"text": ["café".encode(), b"\xff\0"]}),
        ("serving_default", {"text": [b"a"]}),
        ("numbers", {"x": [[1, 2.5, np.inf, 0]], "ids": [3]}),
        ("one", {"clip": b"\xff\0"}),
        ("parse", {"inputs": EXAMPLES[:1]}),
    ]


def test_a_nan_in_a_request_is_fed(tmp_path):
    request = written(tmp_path / "request", '{"instances": [[NaN, 1, 2, 3]]}')
    without = of_x(lambda x: tf.where(tf.math.is_nan(x), 0.0, x))
    verdict = graphwright.verify(of_x(tf.identity), without, check=Check(samples=[request]))
    assert verdict.verdict == DIFFERENT and "The sample request" in verdict.difference.input


def test_raw_bytes_stay_raw(model, tmp_path):
    wav = tf.audio.encode_wav(tf.zeros([8, 1]), 8000).numpy()
    texts = [wav, b"PKU, a university in Beijing", b"[1] is a note", b"42", b"1,2,3"]
    files = [written(tmp_path / f"{number}.bin", text) for number, text in enumerate(texts)]
    document, row = written(tmp_path / "a.json", '{"a": 1}'), written(tmp_path / "e", EXAMPLES[0])
    assert fed(model, tmp_path, *files, f"text={document}", row) == [
        *(("serving_default", {"text": [text]}) for text in [*texts, b'{"a": 1}']),
        ("parse", {"inputs": EXAMPLES[:1]}),
    ]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.gz", gzip.compress(b"\0\1", mtime=0), "is compressed"),
        ("a.gz", gzip.compress(b"good", mtime=0)[:-6], "cannot be unpacked"),
        ("a", pickle.dumps(["good"]), "is a pickle"),
        ("a", b"PAR1\x15\x04PAR1", "Parquet"),
        ("a", '{"text": "good"}\n{"text": "bad"}\n', "JSON lines"),
        ("a", '["good", "bad"]', "not a request"),
        ("a", '{"text": ["good"]}', "not a request"),
        ("a", '{"instances": ["good",]}', "line 1 column 23"),
        ("a", '{"instances": ["café"]}'.encode("latin-1"), "as UTF-8"),
        ("a", '{"instances": []}', "at least one row"),
        ("a", '{"instances": [[1], [1, 2]]}', "unequal lengths"),
        ("a", '{"instances": [1, null]}', "or NaN"),
        ("a", '{"instances": [1, "2"]}', "mixes kinds"),
        ("a", '{"instances": [{"b64": "?"}]}', "no tensor holds"),
        ("a", '{"instances": [{"x": 1}, {"z": 1}]}', "instance 2"),
        ("a", '{"instances": [1], "inputs": [1]}', "Keep one"),
        ("a", '{"instances": ["a"], "signature_name": "pars"}', "Did you mean 'parse'"),
        ("a.tfrecord", b"", "is empty"),
        ("a.tfrecord", b"good", "does not begin"),
    ],
)
def test_what_is_not_understood_is_refused(model, tmp_path, name, content, words):
    check = Check(samples=[written(tmp_path / name, content)])
    with refused("INVALID_SAMPLE", words):
        graphwright.verify(model, model, check=check)


@pytest.mark.parametrize("damage", [lambda c: c[:-1], lambda c: c[:-6] + b"?" + c[-5:]])
def test_damaged_records_are_refused(model, tmp_path, damage):
    path = written(tmp_path / "b", damage(records(tmp_path / "a", EXAMPLES).read_bytes()))
    with refused("INVALID_SAMPLE", "at its record 2"):
        graphwright.verify(model, model, check=Check(samples=[path]))


def test_examples_are_not_taken_for_sentences(tmp_path):
    graph = of_x(tf.strings.length, (None,), tf.string)
    with refused("INVALID_SAMPLE", "parses none"):
        graphwright.verify(graph, graph, check=Check(samples=[records(tmp_path / "a", EXAMPLES)]))


@pytest.mark.parametrize("pipeline", ["serving", "serving quantize_weights"])
def test_a_sample_that_the_original_fails_on_is_refused(tmp_path, pipeline):
    model = save(tmp_path, lambda x, w: tf.debugging.check_numerics(x, "?") @ w, w=matrix(4, 512))
    check = Check(samples=[{"x": X}, {"x": X * np.inf}], max_error=0.05)
    with refused("INVALID_SAMPLE", "The sample 2 cannot be used.*Inf"):
        rewrite(model, pipeline, check=check, verify="auto")


def test_a_sample_that_one_signature_runs_counts_there_alone(tmp_path):
    def make():
        x = placeholder("x", (None, 4))
        checked = tf.debugging.check_numerics(x, "?")
        return {"serving_default": ({"x": x}, {"y": -x}), "strict": ({"x": x}, {"y": checked})}

    model = save_v1(tmp_path / "model", make)
    verdict = graphwright.verify(model, model, check=Check(samples=[{"x": X * np.inf}]))
    assert (verdict.verdict, verdict.sample_trials) == (EQUIVALENT, 1)
    assert any("not used for the signature 'strict'" in note for note in verdict.notes)
