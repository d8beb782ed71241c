import json

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check, ModelsDifferError
from tests.support.graphs import DIFFERENT, build, of_x, placeholder, refused, run

RIGHT, WRONG = of_x(lambda x: x > 0.37), of_x(lambda x: x >= 0.37)
# Joining the two factors rounds otherwise, which a tolerance of zero refuses.
FRAGILE = of_x(lambda x: x * 0.3 * 0.7, shape=(3, 4))


def write(folder, **graphs):
    for name, graph_def in graphs.items():
        (folder / f"{name}.pb").write_bytes(graph_def.SerializeToString())
    return [folder / f"{name}.pb" for name in graphs]


@pytest.fixture(params=["here", "by server"])
def place(request):
    return ["--server", request.getfixturevalue("server")] if request.param != "here" else []


def test_the_saved_input_shows_the_difference_again(cli, place, tmp_path):
    models, saved = write(tmp_path, a=RIGHT, b=WRONG), tmp_path / "écart 1.npz"
    flags = ["--save-difference", saved, "--report", tmp_path / "r.json", *place]
    status, printed = cli("verify", *models, *flags)
    assert (status, "Replay it with --sample" in printed) == (1, True)
    x = np.load(saved)["x"]
    assert not np.array_equal(run(RIGHT, "y:0", x=x), run(WRONG, "y:0", x=x))
    assert not json.loads((tmp_path / "r.json").read_text())["verification"]["difference"]["sample"]
    assert "Input: The sample écart 1.npz" in cli("verify", *models, "--sample", saved, *place)[1]


def test_a_refused_rewrite_saves_its_input(cli, place, tmp_path):
    [model], saved = write(tmp_path, a=FRAGILE), tmp_path / "d.npz"
    command = ["rewrite", model, "-o", tmp_path / "out.pb", "-p", "fold_affine", *place]
    command += ["--rtol", 0, "--atol", 0]
    status, printed = cli(*command, "--save-difference", saved)
    assert (status, "Replay it with --sample" in printed) == (1, True)
    assert "Input: The sample d.npz" in cli(*command, "--sample", saved)[1]


def test_python_saves_it_here_and_through_a_client(client, tmp_path):
    for number, caller in enumerate((graphwright, client)):
        saved = tmp_path / f"{number}.npz"
        with pytest.raises(ModelsDifferError):
            caller.rewrite(
                FRAGILE, "fold_affine", check=Check(rtol=0, atol=0), save_difference=saved
            )
        assert np.load(saved)["x"].shape == (3, 4)


def test_nothing_is_written_without_an_input_that_differs(cli, tmp_path):
    a, b, c = write(tmp_path, a=RIGHT, b=RIGHT, c=of_x(lambda x: x > 0, shape=(1, 4)))
    flag = ["--save-difference", tmp_path / "d.npz"]
    assert cli("verify", a, b, *flag)[0] == 0
    assert "no input to replay" in cli("verify", a, c, *flag)[1]
    assert not flag[1].exists()
    with refused("FILE_ERROR", "reads or writes there"):
        graphwright.verify(a, c, save_difference=c)


@pytest.mark.parametrize(
    ("dtype", "use"),
    [
        (tf.string, lambda x: tf.audio.decode_wav(x)[0]),
        (tf.string, lambda x: tf.cast(tf.io.decode_png(x), "float32")),
        (tf.bfloat16, lambda x: tf.cast(x, "float32")),
        (tf.quint8, lambda x: tf.quantization.dequantize(x, 0, 1)),
        (tf.bool, lambda x: tf.cast(x, "float32")),
        (tf.complex64, tf.abs),
    ],
)
def test_every_dtype_comes_back_exactly(dtype, use, tmp_path):
    def model(shift):
        return build(lambda: tf.add(use(placeholder("file", (), dtype)), shift, "y"))

    models, saved = (model(0.0), model(1.0)), tmp_path / "d.npz"
    found = graphwright.verify(*models, save_difference=saved)
    again = graphwright.verify(*models, check=Check(samples=[saved]))
    assert (again.verdict, again.difference.detail) == (DIFFERENT, found.difference.detail)
    assert again.difference.input.startswith("The sample")


def test_strings_keep_their_trailing_zeros(tmp_path):
    models = [of_x(lambda x, n=n: tf.strings.length(x) + n, (), tf.string) for n in (0, 1)]
    first = Check(samples=[{"x": b"a\0\0"}])
    graphwright.verify(*models, check=first, save_difference=tmp_path / "d.npz")
    again = graphwright.verify(*models, check=Check(samples=[tmp_path / "d.npz"]))
    assert again.difference.detail == "it is 4, not 3"
