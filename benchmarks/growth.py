"""What ten times the graph costs, on awkward shapes: `python -m benchmarks.growth [NAME...]`."""

import functools
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import graphwright
from benchmarks.timing import interleaved, show_header, show_row, speedup
from tests.support.graphs import placeholder, switch_merge_control_flow, v1, write_checkpoint

ROUNDS = 3
SHAPES = {}


def awkward(size, pipeline="serving"):
    """Register a function from `x` and a size to a tensor, or to a list of them."""
    return lambda body: SHAPES.setdefault(body.__name__, (body, size, pipeline))[0]


def weights(*shape):
    return tf.constant(np.random.default_rng().normal(size=shape), tf.float32)


def chain(x, size, step):
    return functools.reduce(lambda y, _: step(y), range(size), x)


@awkward(150)
def reshapes_by_shape(x, size):
    return chain(x, size, lambda y: tf.tanh(tf.reshape(y, tf.shape(y))))


@awkward(80)
def reshapes_by_batch_size(x, size):
    return chain(x, size, lambda y: tf.tanh(tf.reshape(y, [tf.shape(y)[0], 2, -1])))


@awkward(100)
def slices_by_data(x, size):
    return chain(x, size, lambda y: tf.tile(y, [tf.cast(y[0, 0], tf.int32), 1]))


@awkward(300)
def fills_by_shape(x, size):
    return chain(x, size, lambda y: tf.fill(tf.shape(y), 1.0))


@awkward(300)
def plain_reshapes(x, size):
    return chain(x, size, lambda y: tf.reshape(tf.reshape(y, [-1]), [-1, 4]))


@awkward(400)
def scales_in_a_row(x, size):
    return chain(x @ weights(4, 4), size, lambda y: y * 1.001)


@awkward(300)
def constant_chain(x, size):
    return x + chain(weights(4), size, lambda y: tf.sin(y) + weights(4))


@awkward(400)
def readers_of_one_weight(x, size):
    shared = weights(4, 4)
    return chain(x, size, lambda y: tf.tanh(y @ shared * weights()))


@awkward(300)
def equal_constants(x, size):
    return tf.add_n([tf.tanh(x * tf.constant(2.0)) for _ in range(size)])


@awkward(200)
def towers(x, size):
    return tf.concat(
        [tf.tanh(x @ weights(4, 2) + weights(2)) @ weights(2, 1) for _ in range(size)], 1
    )


@awkward(300)
def products_of_one_input(x, size):
    return [tf.tanh(x @ weights(4, 1 + n % 50)) for n in range(size)]


@awkward(400)
def wide_split(x, size):
    return tf.add_n([tf.identity(part) for part in tf.split(x, size)])


@awkward(400)
def wide_constant_split(x, size):
    return tf.add_n([x * part for part in tf.unstack(weights(size, 4))])


@awkward(400)
def wide_identity(x, size):
    return tf.add_n(tf.identity_n([x + float(n) for n in range(size)]))


@awkward(400)
def many_outputs(x, size):
    return [x * weights() for _ in range(size)]


@awkward(400)
def many_inputs(x, size):
    return tf.add_n([placeholder(f"x{n}", (None, 4)) for n in range(size)])


@awkward(300)
def checks_in_a_row(x, size):
    def step(y):
        with tf.control_dependencies([tf.raw_ops.Assert(condition=y[0, 0] < 2, data=[y])]):
            return tf.identity(tf.tanh(y))

    return chain(x, size, step)


@awkward(300)
def switches_on_a_chained_flag(x, size):
    flag = tf.constant(True)
    for _ in range(size):
        no, yes = tf.raw_ops.Switch(data=x, pred=flag)
        x = tf.raw_ops.Merge(inputs=[tf.sin(no), tf.tanh(yes)]).output
        flag = tf.raw_ops.Merge(inputs=list(tf.raw_ops.Switch(data=flag, pred=flag))).output
    return x


def _branches(x, size, flag):
    return chain(x, size, lambda y: tf.cond(flag, lambda: y @ weights(4, 4) * 2, lambda: -y))


def _loops(x, size):
    def step(y):
        return v1.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, tf.tanh(v)), [0, y])[1]

    return chain(x, size, step)


@awkward(200)
def switches_on_a_live_flag(x, size):
    with switch_merge_control_flow():
        return _branches(x, size, placeholder("flag", (), tf.bool))


@awkward(300)
def one_long_switch_branch(x, size):
    def long():
        return chain(x, size, lambda y: tf.tanh(y + x @ weights(4, 4) * weights(4)))

    with switch_merge_control_flow():
        return tf.cond(placeholder("flag", (), tf.bool), long, lambda: -x)


@awkward(100)
def switch_loops(x, size):
    with switch_merge_control_flow():
        return _loops(x, size)


@awkward(50)
def ifs_on_a_live_flag(x, size):
    return _branches(x, size, placeholder("flag", (), tf.bool))


@awkward(50)
def ifs_on_a_constant(x, size):
    return _branches(x, size, tf.constant(1) < 2)


@awkward(8)
def nested_ifs(x, size):
    def nest(y, depth):
        return tf.cond(flag, lambda: nest(tf.tanh(y), depth - 1), lambda: y) if depth else y

    flag = tf.constant(1) < 2
    return nest(x, size)


@awkward(30)
def while_loops(x, size):
    return _loops(x, size)


@awkward(300)
def calls_of_one_function(x, size):
    return chain(x, size, tf.function(lambda y: tf.tanh(y @ weights(4, 4)), autograph=False))


@awkward(100)
def calls_of_many_functions(x, size):
    return chain(x, size, lambda y: tf.function(lambda v: tf.tanh(v), autograph=False)(y))


@awkward(300)
def one_wide_call(x, size):
    function = tf.function(lambda parts: [tf.tanh(part) for part in parts], autograph=False)
    return tf.add_n(function([x + float(n) for n in range(size)]))


@awkward(200)
def variables_through_a_loop(x, size):
    variables = [v1.Variable(weights(4)) for _ in range(size)]

    def body(step, y):
        return step + 1, y + tf.add_n(variables)

    return v1.while_loop(lambda step, _: step < 2, body, [0, x])[1]


@awkward(200)
def reference_variables_in_training(x, size):
    y = chain(x, size, lambda y: tf.tanh(y @ v1.Variable(weights(4, 4), use_resource=False)))
    with tf.control_dependencies([v1.train.GradientDescentOptimizer(0.1).minimize(y)]):
        return tf.identity(y)


@awkward(300)
def writes_to_one_variable(x, size):
    total = v1.Variable(weights(4))

    def step(y):
        with tf.control_dependencies([total.assign_add(y[0])]):
            return y + total

    return chain(x, size, step)


@awkward(400, "training")
def clones_of_one_constant(x, size):
    shared = weights(4)
    return chain(x, size, lambda y: y + shared)


@awkward(300, "insert_tensor_copies")
def copies_of_a_wide_split(x, size):
    return [tf.sin(part) + tf.cos(part) for part in tf.split(x, size)]


@awkward(300, "insert_tensor_copies")
def copies_of_one_tensor(x, size):
    busy = tf.tanh(tf.ensure_shape(x, [2, 4]))
    return [tf.sin(busy @ weights(4, 4)) for _ in range(size)]


@awkward(300, "lower_to_corert")
def lowered_writes(x, size):
    variables = [v1.Variable(weights(4)) for _ in range(size)]
    return functools.reduce(lambda y, variable: y + variable.assign_add(y[0]), variables, x)


def request_for(name, size, folder):
    body, _, pipeline = SHAPES[name]
    with tf.Graph().as_default() as graph:
        outputs = [
            tensor.op.name for tensor in tf.nest.flatten(body(placeholder("x", (None, 4)), size))
        ]
        values = {
            variable.op.name: np.ones(variable.shape, "f") for variable in v1.global_variables()
        }
    prefix = Path(folder, f"{name}-{size}") if values else None
    if prefix:
        write_checkpoint(prefix, values)
    options = {"outputs": outputs, "checkpoint": prefix, "verify": "off"}
    return functools.partial(graphwright.rewrite, graph.as_graph_def(), pipeline, **options)


def main():
    sys.setrecursionlimit(20_000)
    show_header("Graph", "Size", "Seconds", "Seconds at ten times the size", "Times as long")
    for name in sys.argv[1:] or SHAPES:
        size = SHAPES[name][1]
        with tempfile.TemporaryDirectory() as folder:
            runs = {n: request_for(name, n, folder) for n in (size, 10 * size)}
            small, large = interleaved(runs, ROUNDS).values()
        show_row(name, size, *map(statistics.median, (small, large)), speedup(large, small))


if __name__ == "__main__":
    main()
