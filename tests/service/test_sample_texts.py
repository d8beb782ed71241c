"""CSV files, lines of text and folders as samples."""

import gzip
import shutil

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check
from tests.support.graphs import DIFFERENT, EQUIVALENT, of_x, placeholder, refused
from tests.support.samples import feeds, requests, taking, written
from tests.support.saved_models import matrix, save, save_v1
from tests.support.warm_up import requests_in

TABLE = 'Größe,city,rooms,label\n1.5,Köln,3,0\n-2000,"Paris, TX",4,1\n'
SAVED_AS = {
    "plain.csv": TABLE.encode(),
    "a b é.txt": TABLE.encode("utf-8-sig"),
    "windows.csv": (TABLE + "\n,,,\n").replace("\n", "\r\n").encode("cp1252"),
    "mac": TABLE.replace("\n", "\r").encode(),
    "packed.csv.gz": gzip.compress(TABLE.encode()),
    "excel.txt": "Größe\tCity\tRooms\n1.5\tKöln\t3\n-2e3\tParis, TX\t4.0".encode("utf-16"),
    "german.csv": "sep=;\nFlats;;\n\nrooms;größe;city\n3;1,5;Köln\n4;-2.000;Paris, TX".encode(),
    "quoted.csv": '"city", "rooms", "größe"\n"Köln", "3", "1.5"\n"Paris, TX", 4, "-2,000"'.encode(),
}


def files(folder, contents):
    return [written(folder / name, content) for name, content in contents.items()]


def test_columns_go_to_the_inputs_of_their_names_however_the_table_is_saved(tmp_path):
    def make():
        inputs = {
            "größe": placeholder("size", (None, 1)),
            "city": placeholder("city", (None,), tf.string),
            "rooms": placeholder("rooms", (None,), tf.int64),
        }
        text = placeholder("text", (None,), tf.string)
        return {
            "serving_default": ({"text": text}, {"y": tf.strings.length(text)}),
            "flats": (inputs, {key: tf.identity(value) for key, value in inputs.items()}),
        }

    fed = {"größe": [[1.5], [-2000]], "city": ["Köln".encode(), b"Paris, TX"], "rooms": [3, 4]}
    found = requests(save_v1(tmp_path / "model", make), tmp_path, files(tmp_path, SAVED_AS))
    assert found == [("flats", fed)] * len(SAVED_AS)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return taking(tmp_path_factory.mktemp("wide"), x=[(None, 3)])


def test_all_the_numbers_go_to_a_single_input(wide, tmp_path):
    tables = {
        "bare.csv": "1,2.5,3\n4,5,-6\n",
        "header.csv": "a,b,c\n1,2.5,3\n4,5,-6\n",
        "typeset.csv": "a,b,c\n1,2.5,3\n4,5,\N{MINUS SIGN}6\n",
        "axes.csv": "x,y,z\n1,2.5,3\n4,5,-6\n",
        "labelled.csv": "Id,y,a,b,c\n1,0,1,2.5,3\n2,1,4,5,-6\n",
        "iris.data": "1,2.5,3,setosa\n4,5,-6,virginica\n",
        "pandas.csv": ",0,1,2\n0,1,2.5,3\n1,4,5,-6\n",
        "numpy.txt": "# a b c\n1.0e+00 2.5e+00 3.0e+00\n4.0e+00 5.0e+00 -6.0e+00\n",
    }
    expected = {"x": [[1, 2.5, 3], [4, 5, -6]]}
    assert feeds(wide, tmp_path, files(tmp_path, tables)) == [expected] * len(tables)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("1,2,3,0\n4,5,6,1\n", "has 4 columns of numbers, and 'x' takes 3.*write `label`"),
        ("a,b,label\n1,2,0\n", "has 2 columns of numbers"),
        ("a,b,c\n1,2,red\n", "'c' has such values as 'red'"),
        ("a,b,c\n1,2,3\n4,5..0,6\n", "'5..0' in line 3, under 'b'"),
        ("a;b;c\n1;2,500;3\n", "decimals or thousands"),
        ("a,b,c\n1,2,3\n4,5\n7,8,9\n", "has 2 cells in line 3"),
        (b"a,b\x81\x8d\n", "Save it as UTF-8"),
    ],
)
def test_an_ambiguous_or_faulty_table_is_refused(wide, tmp_path, content, words):
    with refused("INVALID_SAMPLE", words):
        graphwright.verify(wide, wide, check=Check(samples=written(tmp_path / "a.csv", content)))


def test_named_columns_leave_the_rest_to_a_wide_input(tmp_path):
    model = taking(tmp_path, user=[(None,), tf.int64], dense=[(None, 2)])
    table = written(tmp_path / "a.csv", f"a,user,b,label\n1,{2**60 + 1},,0\n")
    [fed] = feeds(model, tmp_path, table)
    assert fed["user"] == [2**60 + 1]
    np.testing.assert_array_equal(fed["dense"], [[1, np.nan]])
    with refused("INVALID_SAMPLE", "no column for .*'user'"):
        feeds(model, tmp_path, written(table, "a,usr,b\n1,2,3\n"))
    with refused("INVALID_SAMPLE", "'2.5' in line 2, under 'user', which is no whole number"):
        feeds(model, tmp_path, written(table, "a,user,b\n1,2.5,3\n"))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((2, 2), [[[1, 2], [3, 4]], [[5, 6], [1, 2]]]), ((2,), [[1, 2], [3, 4], [5, 6]])],
)
def test_rows_fill_an_input_of_a_fixed_size(tmp_path, shape, expected):
    table = written(tmp_path / "a.csv", "1,2\n3,4\n5,6\n")
    assert [fed["x"] for fed in feeds(taking(tmp_path, x=[shape]), tmp_path, table)] == expected


def test_the_last_of_many_rows_shows_a_difference(tmp_path, cli, server):
    rows = matrix(3000, 4)
    rows[-1, 0] = 1234.5
    np.savetxt(table := tmp_path / "a.csv", rows, delimiter=",")
    first = save(tmp_path / "a", tf.sin)
    second = save(tmp_path / "b", lambda x: tf.sin(x) + tf.cast(x * 2 == 2469, tf.float32))
    status, printed = cli("verify", first, second, "--sample", table, "--server", server)
    assert status == 1 and "a.csv, rows 2817 to 3000" in " ".join(printed.split())


def test_a_table_becomes_the_examples_that_a_model_parses(tmp_path):
    features = {
        "age": tf.io.FixedLenFeature([], tf.int64, default_value=-1),
        "fare": tf.io.FixedLenFeature([1], tf.float32),
        "town": tf.io.VarLenFeature(tf.string),
    }
    parse = tf.function(lambda x: tf.io.parse_example(x, features)["age"], autograph=False)
    model = taking(tmp_path, parse, examples=[(None,), tf.string])
    table = written(tmp_path / "a.csv", "town,age,fare,survived\nCork,30,7,1\n,,8.5,0\n")
    [fed] = feeds(model, tmp_path, table)
    parsed = tf.io.parse_example(fed["examples"], features)
    assert parsed["age"].numpy().tolist() == [30, -1]
    assert parsed["fare"].numpy().tolist() == [[7], [8.5]]
    assert parsed["town"].values.numpy().tolist() == [b"Cork"]
    with refused("INVALID_SAMPLE", "no column for any feature"):
        feeds(model, tmp_path, written(table, "1,2\n"))


def test_a_model_that_parses_csv_gets_its_rows_as_it_reads_them(tmp_path):
    model = taking(
        tmp_path, lambda x: tf.io.decode_csv(x, [0.0, "", 0])[0], rows=[(None,), tf.string]
    )
    tables = {"a.csv": '1.5,"a,b",2\n,c,3\n', "b.txt": "x;y;z;label\r\n1,5;a,b;2;0\r\n;c;3;1\r\n"}
    expected = {"rows": [b'1.5,"a,b",2', b",c,3"]}
    assert feeds(model, tmp_path, files(tmp_path, tables)) == [expected] * 2


def test_each_line_is_a_string(tmp_path):
    text = 'café, "naïve"\nbad; very\n'
    contents = {
        "plain.txt": text,
        "notepad.txt": (text + "\n \n").replace("\n", "\r\n").encode("utf-16"),
        "marked": text.rstrip().encode("utf-8-sig"),
        "old.txt": text.encode("cp1252"),
        "named.tsv": 'id\tsentence\tnote\n1\t"café, ""naïve"""\ta\n2\tbad; very\tb\n',
        "labelled.csv": 'review,label\n"café, ""naïve""",pos\nbad; very,neg\n',
    }
    model = taking(tmp_path, sentence=[(None, 1), tf.string])
    expected = {"sentence": [['café, "naïve"'.encode()], [b"bad; very"]]}
    assert feeds(model, tmp_path, files(tmp_path, contents)) == [expected] * len(contents)


def test_a_wide_string_input_takes_a_column_for_each_value(tmp_path):
    model = taking(tmp_path, pair=[(None, 2), tf.string])
    table = written(tmp_path / "a.csv", "question,answer,label\nwho,I,1\n")
    assert feeds(model, tmp_path, table) == [{"pair": [[b"who", b"I"]]}]


def test_lines_and_arrays_keep_their_rows_together(tmp_path):
    model = taking(tmp_path, text=[(None,), tf.string], n=[(None,), tf.int64])
    lines = written(tmp_path / "a.txt", "\n".join(map(str, range(300))))
    np.save(tmp_path / "n", np.arange(300))
    runs = feeds(model, tmp_path, [f"text={lines}", f"n={tmp_path / 'n.npy'}"])
    assert [len(run["n"]) for run in runs] == [256, 44]
    assert all(list(map(int, run["text"])) == run["n"] for run in runs)


@pytest.mark.parametrize(
    ("shape", "use"), [((), tf.identity), ((None,), lambda x: tf.io.decode_raw(x, tf.uint8))]
)
def test_a_document_and_raw_bytes_stay_whole(tmp_path, shape, use):
    content = b"one\r\n\r\ntw\xe9\n"
    model = taking(tmp_path, use, x=[shape, tf.string])
    [fed] = feeds(model, tmp_path, written(tmp_path / "a.txt", content))
    assert np.ravel(fed["x"]).tolist() == [content]


def png(size):
    return tf.io.encode_png(tf.fill([size, size, 3], tf.constant(size, tf.uint8))).numpy()


def brightness(image):
    return tf.reduce_mean(tf.cast(tf.io.decode_png(image), tf.float32))


@pytest.fixture
def photos(tmp_path):
    images = {"dogs/a.PNG": png(3), "cats/b é.png": png(2), "cats/a [1].png": png(1)}
    clutter = (".DS_Store", "cats/Thumbs.db", "cats/._b.png", "LICENSE.txt", ".cache/a.png")
    files(tmp_path / "photos", images | dict.fromkeys(clutter, "?"))
    return tmp_path / "photos"


@pytest.mark.parametrize(
    ("shape", "sizes"), [((), [1, 2, 3]), ((None,), [[1], [2], [3]]), ((2,), [[1, 2], [3, 1]])]
)
def test_a_folder_gives_its_images(photos, tmp_path, shape, sizes):
    use = (
        (lambda x: tf.map_fn(brightness, x, fn_output_signature="float32")) if shape else brightness
    )
    found = feeds(taking(tmp_path, use, image=[shape, tf.string]), tmp_path, photos)
    assert [fed["image"] for fed in found] == np.vectorize(png, [object])(sizes).tolist()


def test_a_large_folder_is_taken_from_end_to_end(tmp_path):
    files(tmp_path / "texts", {f"{n // 100}/{n}.txt": f"{n}\n" for n in range(400)})
    first = of_x(tf.strings.length, (None,), tf.string)
    second = of_x(
        lambda x: tf.strings.length(x) + tf.cast(tf.strings.regex_full_match(x, "39.\n"), tf.int32),
        (None,),
        tf.string,
    )
    check = Check(samples=tmp_path / "texts")
    verdict = graphwright.verify(first, second, check=check)
    assert verdict.verdict == DIFFERENT and "texts, 3/390.txt" in verdict.difference.input
    verdict = graphwright.verify(first, first, check=check)
    assert (verdict.verdict, verdict.sample_trials) == (EQUIVALENT, 200)


def test_what_is_wrong_with_a_folder_is_named(photos, wide, tmp_path):
    model = taking(tmp_path, brightness, image=[(), tf.string])
    with refused("INVALID_SAMPLE", "Decode it"):
        graphwright.verify(wide, wide, check=Check(samples=photos))
    written(photos / "dogs/b.png", png(4)[:20])
    with refused("INVALID_SAMPLE", "photos, dogs/b.png cannot be used"):
        graphwright.verify(model, model, check=Check(samples=photos))
    with refused("INVALID_SAMPLE", "folder with no JPEG"):
        graphwright.verify(model, model, check=Check(samples=model))


def test_a_batch_reads_a_table_and_a_folder(photos, wide, cli, tmp_path):
    shutil.copytree(wide, tmp_path / "store/a/1")
    shutil.copytree(taking(tmp_path, brightness, image=[(), tf.string]), tmp_path / "store/b/1")
    written(tmp_path / "a.csv", "1,2,3\n")
    settings = '["*"]\nwarm_up = true\n[a]\nsamples = "a.csv"\n[b]\nsamples = "photos"'
    flags = "--config", written(tmp_path / "c.toml", settings), "--workers", 1, "--verify", "off"
    assert cli("batch", tmp_path / "store", "-o", tmp_path / "out", *flags)[0] == 0
    assert [len(requests_in(tmp_path / f"out/{name}/1")) for name in "ab"] == [1, 3]


def test_every_row_calibrates_a_model_with_a_batch_of_one(tmp_path):
    model = save(tmp_path / "in", lambda x, w: x @ w, (1, 4), w=matrix(4, 8))
    rows = np.repeat(matrix(5, 4) * np.arange(1, 21, 4)[:, None], 4, 0)  # One in four is held back.
    np.savetxt(table := tmp_path / "a.csv", rows, delimiter=",")
    check = Check(samples=table, max_error=0.5)
    result = graphwright.rewrite(
        model, "tflite quantize_activations", check=check, output=tmp_path / "a.tflite"
    )
    verdict = result.report.verification
    assert verdict.sample_trials == 20 and verdict.max_relative_error < 0.5
