import pytest
import tensorflow as tf

from tests.support.train_steps import normal_batches, trains_alike


def with_table(rows, **options):
    def make():
        table = tf.Variable(tf.ones((rows, 2)))

        def step(x):
            before = table.read_value()
            table.scatter_add(tf.IndexedSlices(x, tf.constant([0, 3])))
            return before, table.read_value()

        return step, [table]

    return trains_alike(make, normal_batches(2, 2), "avoid_table_copies " * 2, **options)


def test_a_value_that_is_in_use_is_not_changed_by_later_rows():
    assert with_table(10_000, verify="require").ops["DisableCopyOnRead"] == 2


@pytest.mark.may_not_fire
def test_small_and_compiled_tables_stay():
    assert not with_table(10).ops["DisableCopyOnRead"]
    assert not with_table(10_000, jit_compile=True).ops["DisableCopyOnRead"]
