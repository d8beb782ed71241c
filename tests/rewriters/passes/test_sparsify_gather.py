import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import (
    assert_same_answers,
    checked,
    declined,
    normal,
    of_x,
    ops,
    refused,
    session_for,
)
from tests.support.saved_models import assert_serves_alike, save

WEIGHTS = np.zeros((5000, 1), np.float32)
WEIGHTS[[1, 7, 4999], 0] = 0.5, 1e-7, -0.0
IDS = [[0, 1], [7, 4999]]


def lookup(weights, dtype=tf.int64, wrap=lambda function: function, **options):
    return of_x(wrap(lambda x: tf.gather(tf.identity(weights), x, **options)), (None, 2), dtype)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: tf.function(f, autograph=False)])
@pytest.mark.parametrize(("weights", "dtype"), [(WEIGHTS, tf.int64), (WEIGHTS[:, 0], tf.int32)])
def test_a_table_gives_the_same_bits_with_nothing_run_first(weights, dtype, wrap):
    before = lookup(weights, dtype, wrap)
    after = checked(before, "sparsify_gather").model
    assert ("GatherV2" in ops(after), ops(after)["LookupTableFindV2"]) == (False, 1)
    assert after.ByteSize() < before.ByteSize() / 10
    assert_same_answers(before, after, "y:0", x=IDS)


def test_a_caller_may_still_run_the_tools_init_op():
    with session_for(checked(lookup(WEIGHTS), "sparsify_gather prune").model) as session:
        session.run("group_deps")
        for _ in range(2):
            assert session.run("y:0", {"x:0": IDS})[0].tolist() == [[0], [0.5]]


def test_a_saved_models_variable_is_sparsified(tmp_path):
    original = save(
        tmp_path / "in", lambda x, w: tf.gather(w, tf.cast(abs(x), tf.int32)), w=WEIGHTS
    )
    result = checked(original, "sparsify_gather", outputs=[], output=tmp_path / "out")
    assert result.report.diff.after.bytes < WEIGHTS.nbytes / 2
    assert_serves_alike(original, tmp_path / "out", x=np.float32([[0, 1, 7, 9]]))


@pytest.mark.parametrize(
    ("graph_def", "reason"),
    [
        (lookup(np.ones((9, 2), np.float32)), "more than one value a row"),
        (lookup(np.ones((1, 9), np.float32), axis=1), "first axis"),
        (lookup(np.zeros(9, np.float32)), "all zero"),
    ],
    ids=["rows", "axis", "zeros"],
)
def test_other_lookups_are_declined(graph_def, reason):
    assert reason in declined(checked(graph_def, "sparsify_gather"))["GatherV2"]


@pytest.mark.parametrize("weights", [WEIGHTS, WEIGHTS[:, 0]], ids=["column", "vector"])
def test_no_table_goes_on_a_gpu(weights):
    after = checked(lookup(weights), "set_device(device=/gpu:0) sparsify_gather").model
    assert [node.device for node in after.node if "Table" in node.op] == [""] * 3
    assert_same_answers(lookup(weights), after, "y:0", x=IDS)


def test_a_tables_values_are_not_rounded():
    before = lookup(np.where(np.arange(5000) % 4, 0, normal(5000)))
    result = checked(before, "sparsify_gather quantize_weights round_weights")
    assert ["fills a table" in reason for reason in declined(result).values()] == [True]
    assert_same_answers(before, result.model, "y:0", x=[[0, 4]])


@pytest.mark.may_not_fire
def test_the_tools_checkpoint_argument_is_pointed_to_the_flag():
    with refused("UNKNOWN_OPTION", "`checkpoint`"):
        checked(lookup(WEIGHTS), "sparsify_gather(input_checkpoint=model.ckpt)")
