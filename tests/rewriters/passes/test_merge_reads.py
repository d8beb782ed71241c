import tensorflow as tf

from tests.support.train_steps import normal_batches, trains_alike


def with_variable(step):
    def make():
        variable = tf.Variable([1.0, 2.0])
        return lambda x: step(x, variable), [variable]

    return trains_alike(make, normal_batches(2), "merge_reads")


def test_reads_merge_only_between_the_same_writes():
    def step(x, v):
        before = v * x, v + x
        v.assign_add(x)
        return before, v * x, v - x

    assert with_variable(step).ops["ReadVariableOp"] == 2


def test_a_write_still_waits_for_a_read_that_stands_for_two():
    def step(x, v):
        first = v.read_value()
        for _ in range(20):
            x = tf.tanh(x)
        second = v + x
        v.assign([5.0, 6.0])
        return first, second

    assert with_variable(step).changes("merge_reads")["reads merged"] == 1


def test_unused_reads_go_in_a_branch_too():
    def step(x, v):
        def branch():
            v.read_value()
            v.assign_add(v * v * 0.1)

        tf.cond(x[0] < 9, branch, lambda: None)

    assert with_variable(step).ops["ReadVariableOp"] == 1
