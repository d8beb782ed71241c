"""Each form is tested in a mix that the test chooses, since the search chooses by timing.

Results run in other processes, and are held to their originals with all optimizers off.
"""

import contextlib
import itertools

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check
from graphwright_rewriters.graph.context import Precision
from tests.fuzz.judge import Judge, Step
from tests.support import c_loader
from tests.support.graphs import (
    APPROXIMATE,
    EQUIVALENT,
    declined,
    normal,
    of_x,
    ops,
    refused,
    rewrite,
    run,
)
from tests.support.layers import (
    HEADS,
    IMAGE,
    ROWS,
    WIDTH,
    cases,
    conv,
    dense,
    needs,
    norm,
    relu,
    requests,
    scores,
    weights,
)
from tests.support.passes import changes
from tests.support.precisions import LAYERS, block, in_mix, rms
from tests.support.saved_models import in_python, in_session, matrix, save, save_v1

pytestmark = needs("x86")

INT8, BFLOAT16 = Precision.INT8, Precision.BFLOAT16
# The time of such a layer goes to reading its weights, so that no test rests on a close race.
WIDE = 2048
X, WIDE_ROWS, SQUARE = normal(16, WIDE), (None, WIDE), (WIDE, WIDE)


def answers(judge, graph_def, inputs, optimize=True):
    steps = [Step(["y:0"], {"x:0": x}) for x in inputs]
    found = judge.run(graph_def.SerializeToString(), steps, job=b"", optimize=optimize)
    return [answer if isinstance(answer, str) else answer[0] for answer in found]


@pytest.fixture(scope="module")
def judges():
    with (
        contextlib.closing(Judge(onednn=False)) as plain,
        contextlib.closing(Judge(onednn=True)) as onednn,
    ):
        yield plain, onednn


@pytest.fixture(scope="module")
def check(judges):
    """Holds a lowered function of `x` to an error, on requests of all sizes and on one with NaN."""

    def check(precision, function, shape, error, inputs=None, sample=None):
        before = of_x(function, shape)
        sample = 3 * normal(64, *(n or 5 for n in shape[1:]), seed=1) if sample is None else sample
        after = in_mix(before, precision, sample)
        inputs = inputs or requests(shape, [np.nan])
        wanted = zip(inputs, answers(judges[0], before, inputs, optimize=False), strict=True)
        inputs, wanted = zip(*((x, y) for x, y in wanted if not isinstance(y, str)), strict=True)
        for judge in judges:
            for x, old, new in zip(inputs, wanted, answers(judge, after, inputs), strict=True):
                assert not isinstance(new, str), f"{new} on {x.shape}"
                assert (new.shape, new.dtype) == (old.shape, old.dtype)
                is_clean = ~np.isnan(old).any(tuple(range(1, old.ndim)))
                assert rms(new[is_clean], old[is_clean]) < error, x.shape
                assert np.isnan(new[np.isnan(old)]).all()
        return after

    return check


@cases(**LAYERS)
def test_layers_in_int8(check, case):
    function, shape, layers = case
    found = ops(check(INT8, function, shape, 0.02 + 0.015 * layers))
    assert sum(n for op, n in found.items() if op.startswith("_FusedQuantized")) == layers


@needs("x86-bf16")
@cases(
    **LAYERS,
    attention=(lambda x: tf.nn.softmax(scores(x) / 8 + x[:, :1, None, :, 0]) @ x, HEADS, 2),
    norm=(lambda x: dense(norm(dense(x))), ROWS, 3),
)
def test_layers_in_bfloat16(check, case):
    function, shape, layers = case
    after = check(BFLOAT16, function, shape, 0.006 + 0.003 * layers)
    kinds = {node.attr["T"].type for node in after.node if node.op.startswith("_Mkl")}
    assert kinds == {tf.bfloat16.as_datatype_enum}


@needs("x86-bf16")
def test_a_region_has_casts_only_at_its_edges_and_its_weights_are_stored_narrow(check):
    def model(x):
        pooled = tf.nn.max_pool2d(relu(conv(x)), 2, 1, "SAME")
        data, gate = tf.split(conv(pooled, 1, 2 * WIDTH), 2, 3)
        return dense(tf.reduce_mean(conv(data * tf.sigmoid(gate)), [1, 2]))

    after = check(BFLOAT16, model, IMAGE, 0.02, inputs=requests(IMAGE, []))
    constants = [node.attr["value"].tensor for node in after.node if node.op == "Const"]
    assert ops(after)["Cast"] == 2
    assert tf.float32.as_datatype_enum not in {tensor.dtype for tensor in constants}


@needs("x86-bf16")
@cases(
    large_addend=(lambda x: dense(dense(x) + 1e4 - 1e4), ROWS),
    long_sum=(lambda x: dense(tf.reduce_sum(tf.stack([dense(x)] * 3000, 1), 1)), ROWS),
    least_mask=(
        lambda x: tf.nn.softmax(scores(x) / 8 + (0 * x[:, :1, None, :, 0] + tf.float32.min)) @ x,
        HEADS,
    ),
)
def test_sums_and_masks_keep_their_range(check, case):
    check(BFLOAT16, *case, 0.012, inputs=requests(case[1], [])[:1])


def test_convolutions_hand_their_bytes_on(check):
    found = ops(check(INT8, lambda x: conv(block(conv(x))), IMAGE, 0.08))
    assert found["Cast"] == 2


def test_a_residual_in_int8_may_be_a_constant_and_be_rewritten_again(judges):
    x, positions = normal(2, *IMAGE[1:]), normal(2, *IMAGE[1:], seed=1)
    before = of_x(lambda x: conv(conv(x) + positions), x.shape)
    after = in_mix(before, INT8, x)
    assert ops(after)["_FusedQuantizedConv2D"] == 2 and 's: "Sum"' in str(after)
    again = rewrite(after, "serving", outputs=["y"], target="x86").model
    for judge, graph_def in itertools.product(judges, (after, again)):
        [found] = answers(judge, graph_def, [x])
        assert not isinstance(found, str) and rms(found, run(before, "y:0", x=x)) < 0.05


def test_outlying_channels_and_rows_cost_no_accuracy(check):
    """One range for the tensor would round all the other values to nothing."""
    spread = np.ones(WIDTH, np.float32)
    spread[3] = 60
    kernel = normal(WIDTH, 64) / spread[:, None]
    sample = normal(4096, WIDTH, seed=1) * spread
    inputs = [normal(8, WIDTH) * spread * size for size in (1, 300)]
    check(INT8, lambda x: x @ kernel, ROWS, 0.025, inputs, sample)


@pytest.mark.parametrize("precision", [INT8, pytest.param(BFLOAT16, marks=needs("x86-bf16"))])
def test_a_table_is_narrow_and_only_its_rows_are_widened(judges, precision):
    table = normal(2048, WIDTH) * np.geomspace(1e-3, 1e3, 2048, dtype=np.float32)[:, None]
    before, ids = of_x(lambda x: tf.gather(table, x), [None], tf.int32), np.int32([0, 7, 2047])
    after = in_mix(before, precision, ids)
    assert after.ByteSize() < (0.35 if precision == INT8 else 0.52) * before.ByteSize()
    for judge in judges:
        [rows] = answers(judge, after, [ids])
        assert 0 < max(map(rms, rows, table[ids])) < 0.01


@pytest.mark.parametrize("isa", ["AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI"])
def test_a_host_that_lacks_the_instructions_gives_no_wrong_answer(judges, monkeypatch, isa):
    """Without VNNI, sums of two products saturate. Equal weights and large inputs provoke that."""

    def model(x):
        flat = tf.reshape(
            tf.nn.conv2d(relu(conv(x)), tf.ones([1, 1, WIDTH, 64]), 1, "SAME"), [-1, 64]
        )
        return dense(norm(dense(flat @ tf.ones([64, 64]) / 1e3 * weights(64))))

    before, x = of_x(model, IMAGE), 3 * normal(16, *IMAGE[1:])
    narrow, half = in_mix(before, INT8, x), in_mix(before, BFLOAT16, x)
    expected, [here] = run(before, "y:0", x=x), answers(judges[1], narrow, [x])
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", isa)
    with contextlib.closing(Judge(onednn=True)) as older:
        [in_int8], [in_bfloat16] = answers(older, narrow, [x]), answers(older, half, [x])
    assert rms(in_int8, here) < 2e-3 and rms(in_int8, expected) < 0.08
    assert isinstance(in_bfloat16, str) or rms(in_bfloat16, expected) < 0.03


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    weights = {"first": matrix(*SQUARE), "second": matrix(*SQUARE, seed=1)}
    folder = tmp_path_factory.mktemp("precision") / "wide"
    return save(folder, lambda x, first, second: x + x @ first @ second / 4, WIDE_ROWS, **weights)


def lowered(model, pipeline="lower_precision", target="x86", samples=({"x": X},), **options):
    budget = {key: options.pop(key) for key in ("max_error",) if key in options}
    check = Check(samples=samples, **budget)
    return rewrite(model, pipeline, target=target, check=check, verify="require", **options)


@pytest.mark.parametrize(
    ("dtype", "target", "share"),
    [("int8", "x86", 0.3), pytest.param("bfloat16", "x86-bf16", 0.55, marks=needs("x86-bf16"))],
)
def test_a_saved_model_is_within_two_percent_in_every_loader(wide, tmp_path, dtype, target, share):
    result = lowered(wide, f"lower_precision(dtype={dtype})", target, output=tmp_path)
    verdict, other = result.report.verification, normal(8, WIDE, seed=5)
    assert verdict.verdict == APPROXIMATE and verdict.accuracy.held_back_rows == 4
    served = c_loader.Loaded(tmp_path).run("serving_default", {"x": tf.make_tensor_proto(other)})
    for answer in (in_python(tmp_path, x=other), in_session(tmp_path, x=other), served):
        assert 1e-4 < rms(answer["y"], in_python(wide, x=other)["y"]) < 0.02
    old, new = (sum(f.stat().st_size for f in m.glob("variables/*")) for m in (wide, tmp_path))
    assert 0.2 * old < new < share * old


def test_the_budget_keeps_a_sensitive_layer_in_float(tmp_path):
    def model(x, mild, twins):
        first, second = tf.split(x @ twins, 2, 1)
        return x + x @ mild / 4 + 10 * (first - second)

    half = matrix(*SQUARE, seed=1)
    twins = np.hstack([half, half + matrix(*SQUARE, seed=2) / 10])
    before = save(tmp_path / "in", model, WIDE_ROWS, mild=matrix(*SQUARE), twins=twins)
    result = lowered(
        before, "serving(without=join_projections) lower_precision", output=tmp_path / "out"
    )
    assert changes(result)["layers lowered to int8"] == 1
    assert "a lower precision would gain too little for its error" in declined(result).values()
    assert rms(in_python(tmp_path / "out", x=X)["y"], in_python(before, x=X)["y"]) < 0.02


def test_where_nothing_fits_the_result_is_exact_and_says_so(wide):
    result = lowered(wide, max_error=1e-5)
    assert result.report.verification.verdict == EQUIVALENT and len(declined(result)) == 2
    assert any("has lowered no precisions" in warning for warning in result.report.warnings)


def test_a_frozen_graph_keeps_a_named_weight_in_float():
    def model(x):
        return x + x @ tf.constant(matrix(*SQUARE), name="kept") @ matrix(*SQUARE, seed=1) / 4

    before = of_x(model, WIDE_ROWS)
    result = lowered(before, "lower_precision(keep=kept)", outputs=["y"])
    assert ops(result.model)["_FusedQuantizedConv2D"] == ops(result.model)["_MklNativeFusedMatMul"]
    assert 1e-4 < rms(run(result.model, "y:0", x=X), run(before, "y:0", x=X)) < 0.02


def test_a_signature_without_samples_is_not_calibrated_on_made_up_inputs(tmp_path):
    def make():
        x, z = (tf.compat.v1.placeholder(tf.float32, WIDE_ROWS) for _ in "xz")
        first, second = (v + v @ matrix(*SQUARE, seed=n) / 4 for n, v in enumerate((x, z)))
        return {"serving_default": ({"x": x}, {"y": first}), "other": ({"z": z}, {"y": second})}

    before, after = save_v1(tmp_path / "in", make), tmp_path / "out"
    assert changes(lowered(before, output=after))["layers lowered to int8"] == 1
    assert rms(*(in_session(m, "other", z=X)["y"] for m in (after, before))) < 1e-5


@pytest.mark.may_not_fire
def test_what_it_lacks_is_named(wide):
    with refused("INVALID_OPTION", "needs the target x86-bf16, and int8 is calibrated on real"):
        lowered(wide, samples=())
    with refused("INVALID_OPTION", "lower_precision can ruin a model"):
        rewrite(wide, "lower_precision", target="x86", check=Check(samples=[{"x": X}]))
    result = graphwright.rewrite(wide, "lower_precision", check=Check(samples=[{"x": X}]))
    assert any("lower_precision" in warning for warning in result.report.warnings)
