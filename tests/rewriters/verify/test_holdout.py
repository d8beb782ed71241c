import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check
from graphwright_protos.v1.rewriter_pb2 import Sample, Strings
from graphwright_rewriters import formats
from graphwright_rewriters.options import Options
from graphwright_rewriters.support.sample_messages import pack, read_npz
from graphwright_rewriters.verify.holdout import split_samples
from tests.support.graphs import normal, of_x, refused
from tests.support.lite import under_litert
from tests.support.saved_models import in_python, matrix, save

W = matrix(4, 8)
X = normal(12, 4)
TABLE = "\n".join(",".join(map(str, row)) for row in X)


def split(function, shape, *samples):
    model = formats.load({"m.pb": of_x(function, shape).SerializeToString()})
    holdout = split_samples(model, Options(check=Check(samples=samples)), 0)
    return [[read_npz(sample.npz)["x"] for sample in part] for part in holdout]


@pytest.mark.parametrize(
    ("shape", "samples"),
    [
        ((None, 4), [pack({"x": X})]),
        ((None, 4), [pack({"": row[None]}) for row in X]),
        ((None, 4), [Sample(tensors={"x": tf.make_tensor_proto(X).SerializeToString()})]),
        ((None, 4), [Sample(strings={"": Strings(values=[TABLE.encode()], text=TABLE)})]),
        ((1, 4), [Sample(npz=pack({"x": X}).npz, is_batch=True)]),
    ],
)
def test_every_fourth_row_is_held_back(shape, samples):
    calibration, held_back = map(np.concatenate, split(lambda x: x @ W, shape, *samples))
    np.testing.assert_array_equal(held_back, X[3::4])
    np.testing.assert_array_equal(calibration, np.delete(X, np.s_[3::4], axis=0))


@pytest.mark.parametrize(
    ("function", "shape", "x"),
    [
        (tf.sin, (None, 4), X[:1]),
        (tf.sin, (12, 4), X),
        (lambda x: tf.reshape(x, [12, 4]), (None, 4), X),
        (lambda x: tf.reduce_max(x, 0), (None, 4), X),
    ],
)
def test_what_has_no_rows_to_part_with_is_held_back_only_among_others(function, shape, x):
    assert [len(part) for part in split(function, shape, pack({"x": x}))] == [1, 0]
    [first], [second] = split(function, shape, pack({"x": x}), pack({"x": -x}))
    assert (first == x).all() and (second == -x).all()


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    return save(tmp_path_factory.mktemp("product") / "in", lambda x, w: x @ w, w=W)


@pytest.mark.parametrize("runs", [1, 12])
def test_the_report_has_the_files_error_on_rows_that_calibration_did_not_see(
    product, tmp_path, cli, runs
):
    x, path, flags = X.copy(), tmp_path / "m.tflite", ["--report", tmp_path / "r.html"]
    x[7, 0] = 2 * abs(X).max()  # Calibration on it would have widened the range.
    for number, rows in enumerate(np.split(x, runs)):
        np.savez(tmp_path / f"{number}.npz", x=rows)
        flags += ["--sample", tmp_path / f"{number}.npz"]
    step = "quantize_activations"
    status, printed = cli("rewrite", product, "-p", step, "-o", path, "--max-error", 9, *flags)
    old, new = in_python(product, x=x[3::4])["y"], under_litert(path, x=x[3::4])["y"]
    parts = zip(*(np.split(y, min(runs, 3)) for y in (old, new)), strict=True)
    error = max(abs(b - a).max() / abs(a).max() for a, b in parts)
    assert status == 0 and error > 0.2
    for text in (" ".join(printed.split()), (tmp_path / "r.html").read_text()):
        assert f"On {runs} real sample" in text
        assert f"On the 3 rows held back from calibration, they were {100 * error:.3g}%" in text


def test_the_rows_held_back_must_fit_the_budget_by_themselves(product, tmp_path):
    x = np.sign(normal(200, 4))
    x[3::4] /= 3  # Their errors are as large as the others', and their values are not.
    check, path = Check(samples=[{"x": x}], max_error=0.015), tmp_path / "m.tflite"
    with pytest.raises(graphwright.ModelsDifferError, match="on the 50 rows held back") as caught:
        graphwright.rewrite(product, "quantize_activations", check=check, output=path)
    assert caught.value.verification.max_relative_error < 0.015 and not path.exists()


def test_a_calibrated_pass_is_always_held_to_a_budget(product, tmp_path):
    x = X.copy()
    x[7] *= 10

    def rewrite(verify="auto", **budget):
        check, path = Check(samples=[{"x": x}], **budget), tmp_path / "m.tflite"
        return graphwright.rewrite(
            product, "quantize_activations", check=check, verify=verify, output=path
        )

    with pytest.raises(graphwright.ModelsDifferError, match="the budget is 2%"):
        rewrite()
    assert rewrite(min_agreement=0.1).report.verification.max_relative_error > 0.02
    with refused("INVALID_OPTION", "quantize_activations can ruin a model"):
        rewrite("off")
