"""Our own rules for shapes and sizes, against TensorFlow's inference and its kernels."""

import random

import numpy as np
import pytest
import tensorflow as tf

from graphwright_rewriters.analysis.shapes import Shapes, rules
from graphwright_rewriters.analysis.shapes.sizes import SIZE_OPS
from graphwright_rewriters.graph import traits
from graphwright_rewriters.graph.importer import load_graph
from tests.support.graphs import placeholder, session_for, switch_merge_control_flow, v1

ops = tf.raw_ops
TRIES = 60


class Draw(random.Random):
    def shape(self, rank=None):
        rank = self.randrange(5) if rank is None else rank
        return [self.choice([None, 0, 1, 1, 2, 2, 2, 3, 4, 6]) for _ in range(rank)]

    def tensor(self, shape=None, dtype=tf.float32):
        return placeholder("x", self.shape() if shape is None else shape, dtype)

    def alike(self, shape, count):
        """Tensors of one shape, of which some sizes are hidden."""
        return [
            self.tensor([None if self.random() < 0.2 else n for n in shape]) for _ in range(count)
        ]

    def ints(self, count, low=-3, high=4):
        return tf.constant([self.randint(low, high) for _ in range(count)], tf.int32)

    def axis(self):
        return self.randint(-3, 3)

    def flag(self):
        return self.random() < 0.5

    def steps(self):
        return [1, self.randint(1, 3), self.randint(1, 3), 1]

    def image(self, channels=2):
        if self.random() < 0.1:
            return placeholder("x", None)
        return self.tensor([*self.shape(1), *self.choices([None, 2, 5, 8, 9], k=2), channels])

    def window(self):
        return {"strides": self.steps(), "padding": self.choice(["SAME", "VALID"])}

    def sizes(self):
        """A vector of integers, some of which only a run would tell."""
        unknown = placeholder("n", (), tf.int32)
        return tf.stack([self.choice([-1, 1, 2, 3, 4, unknown]) for _ in range(self.randint(1, 3))])


def convolution(op):
    def make(draw):
        weights = draw.tensor([draw.randint(1, 3), draw.randint(1, 3), 2, draw.randint(1, 3)])
        return op(input=draw.image(), filter=weights, dilations=draw.steps(), **draw.window())

    return make


def popped(draw):
    shape = draw.shape(draw.randint(1, 3))
    sizes = [-1 if size is None else size for size in shape]
    rows = tf.raw_ops.TensorListFromTensor(tensor=draw.tensor([2, *shape]), element_shape=sizes)
    return tf.raw_ops.TensorListPopBack(
        input_handle=rows, element_shape=sizes, element_dtype=tf.float32
    )[1]


def batch_product(op):
    def make(draw):
        x, y = (draw.tensor([*draw.shape(draw.randrange(3)), 2, 2]) for _ in "xy")
        x, y = (x, y) if draw.flag() else draw.alike(draw.shape(3), 2)
        return op(x=x, y=y, adj_x=draw.flag(), adj_y=draw.flag())

    return make


def fused(op, data, weights, **attrs):
    inputs = [data, weights, placeholder("bias", weights.shape[-1:])]
    attrs |= {"num_args": {"i": 1}, "fused_ops": {"list": {"s": [b"BiasAdd"]}}}
    attrs = {name: v1.AttrValue(**value) for name, value in (attrs | {"T": {"type": 1}}).items()}
    return v1.get_default_graph().create_op(op, inputs, name="fused", attrs=attrs).outputs


def fused_convolution(draw, op):
    window = {"strides": {"list": {"i": draw.steps()}}, "padding": {"s": b"SAME"}}
    weights = draw.tensor([3, 2, 2, 4])
    arguments = {"TArgs": {"list": {"type": [1]}}, "num_host_args": {"i": 0}}
    return fused(op, draw.image(), weights, **arguments, **window)


def batch_norm(op):
    def make(draw):
        vectors = {name: draw.tensor([2]) for name in ("scale", "offset", "mean", "variance")}
        return op(x=draw.image(), is_training=draw.flag(), **vectors)

    return make


def strided_slice(draw, data=None):
    count = draw.randint(1, 3) if data is None else 1
    masks = {
        f"{name}_mask": draw.randrange(1 << count) * (draw.random() < 0.4)
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    }
    steps = [draw.choice([1, 1, 1, 2, -1]) for _ in range(count)]
    data = draw.tensor() if data is None else data
    return ops.StridedSlice(
        input=data, begin=draw.ints(count), end=draw.ints(count), strides=steps, **masks
    )


def elementwise(name):
    def make(draw):
        dtype = tf.bool if name.startswith("Logical") else tf.float32
        shape = draw.shape()
        other = [draw.choice([n, n, 1, None]) for n in shape[draw.randint(0, len(shape)) :]]
        x, y = draw.sample([draw.tensor(shape, dtype), draw.tensor(other, dtype)], 2)
        return getattr(ops, name)(x=x, y=y)

    return make


def reduction(name):
    def make(draw):
        data = draw.tensor(dtype=tf.bool if name in ("All", "Any") else tf.float32)
        axes = draw.ints(draw.randrange(3), -2, 2) if draw.flag() else draw.axis()
        return getattr(ops, name)(input=data, axis=axes, keep_dims=draw.flag())

    return make


def concatenation(draw):
    return ops.ConcatV2(values=draw.alike(draw.shape(), draw.randint(2, 3)), axis=draw.axis())


def padding(draw):
    return tf.constant([[draw.randint(0, 2) for _ in "ab"] for _ in range(2)])


def read(draw):
    handle = ops.VarHandleOp(dtype=tf.float32, shape=draw.shape())
    return ops.ReadVariableOp(resource=handle, dtype=tf.float32)


CASES = {
    "TensorListPopBack": popped,
    **{name: elementwise(name) for name in (*traits.BINARY_OPS, *traits.COMPARISON_OPS, "Pow")},
    **{name: reduction(name) for name in traits.REDUCTION_OPS},
    **{name: batch_norm(getattr(ops, name)) for name in traits.BATCH_NORM_OPS},
    **{name: batch_product(getattr(ops, name)) for name in traits.BATCH_PRODUCT_OPS},
    **{name: convolution(getattr(ops, name)) for name in ("Conv2D", "DepthwiseConv2dNative")},
    "_FusedConv2D": lambda d: fused_convolution(d, "_FusedConv2D"),
    "_MklNativeFusedConv2D": lambda d: fused_convolution(d, "_MklNativeFusedConv2D"),
    **{
        op: lambda d, op=op: fused(op, d.tensor(d.shape(2)), d.tensor([2, 3]))
        for op in ("_FusedMatMul", "_MklNativeFusedMatMul")
    },
    "MatMul": lambda d: ops.MatMul(
        a=d.tensor(d.shape(2)), b=d.tensor(d.shape(2)), transpose_a=d.flag(), transpose_b=d.flag()
    ),
    "MaxPool": lambda d: ops.MaxPool(input=d.image(), ksize=d.steps(), **d.window()),
    "AvgPool": lambda d: ops.AvgPool(value=d.image(), ksize=d.steps(), **d.window()),
    "AddN": lambda d: ops.AddN(inputs=d.alike(d.shape(), 3)),
    "Softmax": lambda d: ops.Softmax(logits=d.tensor()),
    "LogSoftmax": lambda d: ops.LogSoftmax(logits=d.tensor()),
    "BiasAdd": lambda d: ops.BiasAdd(value=d.tensor(), bias=d.tensor(d.shape(1))),
    "Shape": lambda d: ops.Shape(input=d.tensor()),
    "ShapeN": lambda d: ops.ShapeN(input=[d.tensor(), d.tensor()]),
    "Size": lambda d: ops.Size(input=d.tensor()),
    "Rank": lambda d: ops.Rank(input=d.tensor()),
    "Fill": lambda d: ops.Fill(dims=d.sizes(), value=0.0),
    "ReadVariableOp": read,
    "Switch": lambda d: ops.Switch(data=d.tensor(), pred=d.tensor([], tf.bool)),
    "Merge": lambda d: ops.Merge(inputs=d.alike(d.shape(), 2)),
    "Enter": lambda d: ops.Enter(data=d.tensor(), frame_name="loop", is_constant=d.flag()),
    "Reshape": lambda d: ops.Reshape(tensor=d.tensor(), shape=d.sizes()),
    "Squeeze": lambda d: ops.Squeeze(input=d.tensor(), axis=[d.axis()] * d.flag()),
    "ExpandDims": lambda d: ops.ExpandDims(input=d.tensor(), axis=d.axis()),
    "Transpose": lambda d: ops.Transpose(x=d.tensor(d.shape(3)), perm=d.sample(range(3), 3)),
    "Pad": lambda d: ops.Pad(input=d.tensor(d.shape(2)), paddings=padding(d)),
    "PadV2": lambda d: ops.PadV2(
        input=d.tensor(d.shape(2)), paddings=padding(d), constant_values=1.0
    ),
    "ConcatV2": concatenation,
    "Pack": lambda d: ops.Pack(values=d.alike(d.shape(), 2), axis=d.axis()),
    "Unpack": lambda d: ops.Unpack(value=d.tensor(), num=2, axis=d.axis()),
    "Split": lambda d: ops.Split(value=d.tensor(), num_split=2, axis=d.axis()),
    "Gather": lambda d: ops.Gather(params=d.tensor(), indices=d.tensor(dtype=tf.int32)),
    "GatherV2": lambda d: ops.GatherV2(
        params=d.tensor(), indices=d.tensor(dtype=tf.int32), axis=d.axis()
    ),
    "Slice": lambda d: ops.Slice(
        input=d.tensor(d.shape(2)), begin=d.ints(2, 0, 2), size=d.ints(2, -1, 2)
    ),
    "StridedSlice": strided_slice,
}


def drawn(make, seed):
    """A graph, and the results of each attempt that TensorFlow accepts."""
    draw, results = Draw(seed), []
    with tf.Graph().as_default() as graph:
        for _ in range(TRIES):
            try:
                results += tf.nest.flatten(make(draw))
            except ValueError:
                continue
    return graph.as_graph_def(), results


def static(tensor):
    return None if tensor.shape.rank is None else tuple(tensor.shape.as_list())


def test_every_rule_is_tested():
    assert rules._RULES.keys() == CASES.keys()


@pytest.mark.parametrize("op", sorted(CASES))
def test_a_rule_gives_what_tensorflow_infers(op):
    graph_def, results = drawn(CASES[op], op)
    graph = load_graph(graph_def)
    shapes, ruled = Shapes.of(graph), 0
    for result in results:
        tensor = graph.main.find_tensor(result.name)
        inputs = tensor.node.inputs
        assert shapes[tensor] == static(result), (
            tensor.node.proto,
            list(map(static, result.op.inputs)),
        )
        known = [shapes[t] for t in inputs], list(map(shapes.sizes, inputs))
        ruled += rules.ruled_shapes(tensor.node, *known) is not None
    assert ruled >= 5


def size_arithmetic(draw):
    """One of the ops that graphs compute shapes with, on the sizes of a partly known tensor."""
    sizes = tf.shape(placeholder("x", [None, *draw.choices(range(1, 7), k=3)]))
    other = draw.choice([draw.ints(4), draw.randint(-2, 3), draw.ints(1)])
    binary = ("Add", "AddV2", "Sub", "Mul", "FloorDiv", "FloorMod", "Maximum", "Minimum")
    return draw.choice(
        [
            lambda: getattr(ops, draw.choice(binary))(x=sizes, y=tf.where(other == 0, 1, other)),
            lambda: getattr(ops, draw.choice(binary))(
                x=sizes, y=draw.choice([-2, 3, [1, 2, 3, 4]])
            ),
            lambda: getattr(ops, draw.choice(binary))(x=other, y=sizes),
            lambda: strided_slice(draw, sizes),
            lambda: ops.Slice(input=sizes, begin=draw.ints(1, 0, 2), size=draw.ints(1, -1, 2)),
            lambda: ops.GatherV2(params=sizes, indices=draw.ints(2, 0, 3), axis=0),
            lambda: ops.Gather(params=sizes, indices=draw.ints(2, 0, 3)),
            lambda: ops.Unpack(value=sizes, num=4),
            lambda: ops.Pack(values=[sizes, draw.ints(4)], axis=draw.randint(-2, 1)),
            lambda: ops.ConcatV2(values=[draw.ints(2), sizes], axis=draw.choice([0, -1])),
            lambda: ops.Prod(input=sizes[draw.randrange(3) :], axis=0, keep_dims=draw.flag()),
            lambda: ops.Cast(x=sizes, DstT=tf.int64),
            lambda: ops.Mul(x=sizes, y=2**30),
            lambda: [tf.reshape(sizes, [2, 2]), tf.squeeze(tf.expand_dims(sizes, 0))],
            lambda: [ops.Size(input=sizes), ops.Rank(input=sizes), *ops.ShapeN(input=[sizes] * 2)],
        ]
    )()


def test_known_sizes_are_those_that_the_kernels_give():
    checked = set()
    for seed in range(6):
        graph_def, results = drawn(size_arithmetic, seed)
        graph = load_graph(graph_def)
        shapes = Shapes.of(graph)
        inputs = (node.name for node in graph.main.with_op("Placeholder"))
        feeds = {f"{n}:0": np.ones([5, *shapes[graph.main.find_tensor(n)][1:]]) for n in inputs}
        with session_for(graph_def) as session:
            values = session.run([result.name for result in results], feeds)
        for result, value in zip(results, values, strict=True):
            sizes = shapes.sizes(graph.main.find_tensor(result.name))
            for ours, actual in zip(sizes or (), np.ravel(value), strict=bool(sizes)):
                assert ours in (None, actual), result.op
                checked |= {result.op.type} if ours is not None else set()
    assert checked >= SIZE_OPS - {"Shape", "ExpandDims"}


def test_what_a_handle_holds_has_its_shape_from_tensorflow():
    def make(draw):
        rows = tf.TensorArray(tf.float32, 3, element_shape=[2, 5])
        listed = ops.TensorListFromTensor(tensor=draw.tensor([3, 4]), element_shape=[4])
        item = ops.TensorListGetItem(
            input_handle=tf.identity(listed), index=0, element_shape=-1, element_dtype=tf.float32
        )
        table = tf.identity(ops.VarHandleOp(dtype=tf.float32, shape=[9, 7]))
        return rows.read(0), item, ops.ResourceGather(resource=table, indices=[1], dtype=tf.float32)

    with switch_merge_control_flow():
        graph_def, results = drawn(make, 0)
    graph = load_graph(graph_def)
    found = [Shapes.of(graph)[graph.main.find_tensor(result.name)] for result in results[:3]]
    assert found == [(2, 5), (4,), (1, 7)]
