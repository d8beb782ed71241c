"""What becomes of a model that does not convert as it is: fixed sizes, or advice that works."""

import ast
import re

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import graphwright
from graphwright import Check
from tests.support.graphs import normal, of_x, placeholder, refused, run, v1
from tests.support.lite import under_litert
from tests.support.saved_models import matrix, save, save_v1


def input_of(path):
    [port] = Interpreter(str(path)).get_input_details()
    return list(port["shape"]), list(port["shape_signature"])


def read_back(x):
    """A list that is read by index converts only if its elements have one known shape."""
    start = [0, tf.TensorArray(x.dtype, 5)]
    return tf.while_loop(lambda i, _: i < 5, lambda i, a: (i + 1, a.write(i, -x)), start)[1].read(1)


@pytest.mark.parametrize(
    ("check", "batch", "source"),
    [
        (Check(), 1, "with a batch of 1"),
        (Check(shapes={"x": [3, 4]}), 3, "from `Check(shapes=...)`"),
        (Check(samples=[{"x": normal(2, 4)}]), 2, "from the sample"),
    ],
)
def test_a_size_that_cannot_stay_open_is_fixed_and_reported(check, batch, source, tmp_path):
    path = tmp_path / "m.tflite"
    report = graphwright.rewrite(of_x(read_back), output=path, check=check, verify="require").report
    assert f"takes only 'x' [{batch},4] ({source})" in report.warnings[-1]
    assert input_of(path)[1] == [batch, 4]
    np.testing.assert_array_equal(under_litert(path, x=normal(batch, 4))["y"], -normal(batch, 4))


def test_no_more_is_fixed_than_must_be(tmp_path):
    before = of_x(lambda x: tf.nn.conv2d(x, matrix(3, 3, 2, 2), 1, "SAME"), shape=None)
    with refused("CANNOT_CONVERT", "Conv2D .* 'x' has no rank: .*shapes={'x': "):
        graphwright.rewrite(before, output=tmp_path / "m.tflite")
    check = Check(shapes={"x": [1, 6, 6, 2]})
    graphwright.rewrite(before, output=tmp_path / "m.tflite", check=check, verify="require")
    assert input_of(tmp_path / "m.tflite") == ([1, 6, 6, 2], [-1, -1, -1, 2])
    x = normal(2, 4, 5, 2)
    answer = under_litert(tmp_path / "m.tflite", x=x)["y"]
    np.testing.assert_allclose(answer, run(before, "y:0", x=x), atol=1e-5)


def layers(x):
    return tf.tanh(tf.tanh(x @ matrix(4, 4)) @ matrix(4, 4))


@pytest.mark.parametrize(
    ("model", "option"),
    [
        (lambda x: layers(tf.math.erfinv(x / 9)), "inputs"),
        (lambda x: tf.math.erfinv(layers(x)), "outputs"),
    ],
)
def test_the_cut_that_is_advised_converts(model, option, tmp_path):
    source = save(tmp_path / "m", model, (2, 4))
    with pytest.raises(graphwright.InvalidInputError) as caught:
        graphwright.rewrite(source, output=tmp_path / "m.tflite")
    [names] = re.findall(rf"`output='model.pb'`, .* `{option}=(.+)`\.$", str(caught.value))
    graphwright.rewrite(source, "tflite", output=tmp_path / "model.pb", verify="off")
    cut = {option: ast.literal_eval(names)}
    graphwright.rewrite(
        tmp_path / "model.pb", output=tmp_path / "m.tflite", verify="require", **cut
    )


def test_the_signatures_that_convert_are_named(tmp_path):
    functions = {"good": tf.tanh, "odd": tf.math.erfinv, "other": lambda x: tf.math.erfinv(x) + 1}
    traces = {
        key: tf.function(lambda x, f=f: {"y": f(x)}).get_concrete_function(tf.TensorSpec([2]))
        for key, f in functions.items()
    }
    tf.saved_model.save(tf.Module(), tmp_path / "m", traces)
    with refused("CANNOT_CONVERT", r"add `signatures=\['good'\]`\.$"):
        graphwright.rewrite(tmp_path / "m", output=tmp_path / "m.tflite")


def test_a_reference_variable_that_is_written_is_named(tmp_path):
    def make():
        x, total = placeholder("x", ()), v1.Variable(0.0, name="total", use_resource=False)
        return {"serving_default": ({"x": x}, {"y": tf.identity(v1.assign_add(total, x))})}

    with refused("CANNOT_CONVERT", "reference variable that is written, such as 'total'"):
        graphwright.rewrite(save_v1(tmp_path / "m", make), output=tmp_path / "m.tflite")


def quantized(x):
    return tf.quantization.dequantize(
        *tf.raw_ops.QuantizeV2(input=x, min_range=-1, max_range=1, T=tf.qint32)
    )


def joined(x):
    array = tf.TensorArray(x.dtype, 2, infer_shape=False)
    body = lambda i, array: (i + 1, array.write(i, x[: i + 1]))  # noqa: E731
    return tf.while_loop(lambda i, _: i < 2, body, [0, array])[1].concat()


FAILURES = {
    r"Tanh in float64 \(at 'Tanh'\).* export the model in float32": lambda: of_x(
        tf.tanh, (2,), tf.float64
    ),
    "replace_lists left 'TensorArrayV2', since it is given to": lambda: of_x(joined, (2, 4)),
    "QuantizeV2 .at 'QuantizeV2'.": lambda: of_x(quantized, (2,)),
}


@pytest.mark.parametrize(("message", "make"), FAILURES.items())
def test_no_error_is_in_mlir(message, make, tmp_path, capfd):
    with pytest.raises(graphwright.InvalidInputError, match=message) as caught:
        graphwright.rewrite(make(), outputs=["y"], output=tmp_path / "m.tflite")
    assert caught.value.reason == "CANNOT_CONVERT"
    printed = str(caught.value) + capfd.readouterr().err
    assert not re.search(r"tfl?\.\w|tensor<|loc\(|MLIR|legalize|!tf", printed)
