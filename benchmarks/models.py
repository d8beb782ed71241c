"""The models that the benchmarks use, and what the peers make of them."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.grappler import tf_optimizer
from tensorflow.python.tools import optimize_for_inference_lib

import graphwright
from tests.support import keras_models
from tests.support.installs import SCRIPTS, python_of

v1 = tf.compat.v1

_APPLICATIONS = ("ResNet50", "MobileNetV2", "EfficientNetB0", "DenseNet121")
_PRETRAINED = ("sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50")
_IMAGE = (224, 224, 3)
# Each has the shape of a batch of one.
_KERAS = {
    **{
        name: (functools.partial(keras_models.application, name, _IMAGE, 1000), (1, *_IMAGE))
        for name in _APPLICATIONS
    },
    "transformer": (functools.partial(keras_models.transformer, 4, 64, 128, 512), (1, 64, 128)),
    "ranking": (functools.partial(keras_models.ranking, 48), (1, 48 * 16)),
}


class Model(NamedTuple):
    name: str
    graph_def: v1.GraphDef
    feeds: dict[str, np.ndarray]
    outputs: list[str]


def all_models():
    """The Keras models, and public ones if GRAPHWRIGHT_CORPUS names their folder."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    for name, (_, shape) in _KERAS.items():
        yield Model(name, _frozen(name), {"x": normal(*shape)}, ["Identity"])
    if not (corpus := os.environ.get("GRAPHWRIGHT_CORPUS")):
        return
    sound = tf.audio.encode_wav(normal(16_000, 1) / 8, 16_000).numpy()
    for name, path, feeds, output in (
        (
            "DS-CNN",
            "ARM-software__ML-KWS-for-MCU/DS_CNN_S.pb",
            {"wav_data": sound},
            "labels_softmax",
        ),
        ("GRU", "onnx__tensorflow-onnx/gru.pb", {"X": normal(1, 784), "keep_prob": 1.0}, "output"),
        ("Hey Snips", "sonos__tract/hey_snips_3.pb", {"inputs": normal(200, 40)}, "logits"),
        (
            "FSRCNN",
            "Saafke__FSRCNN_Tensorflow/FSRCNN-small_x2.pb",
            {"IteratorGetNext": normal(1, 128, 128, 1)},
            "NCHW_output",
        ),
    ):
        yield Model(name, v1.GraphDef.FromString(Path(corpus, path).read_bytes()), feeds, [output])


def _frozen(name):
    return v1.GraphDef.FromString(frozen_file(name).read_bytes())


def frozen_file(name):
    def write(path):
        path.write_bytes(keras_models.frozen(_KERAS[name][0]).SerializeToString())

    return _kept(f"{name}.pb", write)


def saved_models():
    """Each stock export with its name: Keras 3's, and pretrained ones from Hugging Face."""
    yield from ((name, export(name)) for name in _KERAS)
    yield from ((path.name, path) for _, path in pretrained())


def recurrent(name, version):
    """The stock export of a recurrent net from Keras 2 or 3."""
    return _kept(
        f"{name} of Keras {version}", functools.partial(keras_models.save_recurrent, name, version)
    )


def generator(name, *options):
    return _from_hub(name, "export_generator.py", *options)


def pretrained():
    """Each with its name on Hugging Face."""
    for name in _PRETRAINED:
        yield name, export(name)


def export(name):
    """The stock export of a Keras model, or of the one that has this name on Hugging Face."""
    if name in _KERAS:
        return _from_keras(name, _KERAS[name][0])
    return _from_hub(name, "export_pretrained.py")


def onnx_file(stock):
    def write(path):
        command = [python_of("onnx"), "-m", "benchmarks.to_onnx", stock, path]
        subprocess.run(command, check=True, capture_output=True)

    return _kept(f"{stock.name}.onnx", write)


def lite_file(stock):
    """The converter alone refuses a loop whose batch is open, so this is our own conversion."""

    def write(path):
        graphwright.rewrite(stock, output=(file := path.with_suffix(".tflite")), verify="off")
        file.rename(path)

    return _kept(f"{stock.name}.lite", write)


def _from_keras(name, make):
    return _kept(name, lambda path: keras_models.calibrated(make).export(path, verbose=False))


def _from_hub(name, script, *options):
    def write(path):
        command = [python_of("exporter"), SCRIPTS / script, name, path, *options]
        subprocess.run(command, check=True, capture_output=True)

    return _kept("".join([name.rpartition("/")[2], *options]), write)


def _kept(name, write):
    """Building a model takes a minute, so each is kept in the temporary folder."""
    path = Path(tempfile.gettempdir(), f"graphwright-benchmarks-{os.getuid()}", name)
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        write(partial := path.with_name(f"{name}.partial"))
        partial.rename(path)
    return path


def generated(size):
    """A chain of blocks of ten nodes, of which two fold and one is an identity."""
    rng = np.random.default_rng(0)
    graph_def = v1.GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
    float32 = {"type": tf.float32.as_datatype_enum}
    shape = {"dim": [{"size": 4}]}

    def add(op, *inputs, **attrs):
        name = f"n{len(graph_def.node)}"
        graph_def.node.add(name=name, op=op, input=inputs, attr=attrs or {"T": float32})
        return name

    def constant():
        content = rng.uniform(0.5, 1, 4).astype(np.float32).tobytes()
        tensor = {"dtype": float32["type"], "tensor_shape": shape, "tensor_content": content}
        return add("Const", dtype=float32, value={"tensor": tensor})

    x = first = add("Placeholder", dtype=float32, shape={"shape": shape})
    for _ in range(size // 10):
        factor = add("Sqrt", add("AddV2", constant(), constant()))
        gated = add("Tanh", add("Identity", add("Mul", x, factor)))
        x = add("Sin", add("Sub", add("Relu", gated), x))
    return Model(f"{size:,} nodes", graph_def, {first: np.ones(4, np.float32)}, [x])


def grappler(model):
    """A function that runs Grappler with its default settings. Making its input is not timed."""
    with tf.Graph().as_default():
        tf.import_graph_def(model.graph_def, name="")
        meta_graph = v1.train.export_meta_graph()
    meta_graph.collection_def["train_op"].node_list.value.extend(model.outputs)
    return functools.partial(tf_optimizer.OptimizeGraph, v1.ConfigProto(), meta_graph)


def optimize_for_inference(model):
    """A function that runs TensorFlow's own deployment script."""
    nodes = {node.name: node for node in model.graph_def.node}
    dtypes = [nodes[name].attr["dtype"].type for name in model.feeds]
    optimize = optimize_for_inference_lib.optimize_for_inference
    return functools.partial(optimize, model.graph_def, list(model.feeds), model.outputs, dtypes)
