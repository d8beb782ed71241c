import tensorflow as tf

from tests.support.graphs import nodes, of_x, rewrite


def gram(x):
    return tf.matmul(x, x, transpose_a=True)


def test_only_defaults_go_at_the_top_and_in_functions():
    before = of_x(lambda x: gram(tf.function(gram, autograph=False)(x)))
    after = rewrite(before, "strip_default_attrs", verify="require").model
    for scope in (after, *after.library.function):
        assert sorted(nodes(scope)["MatMul"].attr) == ["T", "transpose_a"]
