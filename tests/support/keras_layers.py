"""Models that hold every built-in layer of one Keras, many to a model and each with an output.

`python -m tests.support.keras_layers PACKAGE GROUP.SUFFIX...` saves them, with inputs and what that
Keras predicts from each file. With no file, it names the layers that no model has. It needs only
TensorFlow, so any environment can run it.
"""

import importlib
import inspect
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

GROUPS = ("vectors", "images", "sequences", "masks", "tokens")
SUFFIXES = (".keras", ".h5")
LEFT_OUT = {
    **dict.fromkeys(("Layer", "Wrapper", "AbstractRNNCell"), "It is a base class."),
    **dict.fromkeys(
        ("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"), "It holds code."
    ),
}
WORDS = ["the", "cat", "sat", "naïve"]
_RANDOM = np.random.default_rng(0)


def normal(*shape):
    return _RANDOM.normal(size=shape).astype(np.float32)


class Builder:
    def __init__(self, keras, suffix):
        self.keras, self.is_keras2 = keras, keras.__version__.startswith("2.")
        self.suffix = suffix
        self.is_limited = suffix == ".h5" and not self.is_keras2
        """Keras 3 cannot keep some of its layers in an `.h5` file."""
        self.inputs, self.values, self.outputs = {}, {}, {}

    def input(self, name, value, is_open=False):
        shape = (None, *value.shape[2:]) if is_open else value.shape[1:]
        dtype = "string" if value.dtype.kind == "U" else value.dtype.name
        self.values[name] = value
        self.inputs[name] = self.keras.Input(shape, dtype=dtype, name=name)
        return self.inputs[name]

    def add(self, names, x, *arguments, **settings):
        """Each of these layers that this Keras has."""
        for name in names.split():
            if kind := getattr(self.keras.layers, name, None):
                self.keep(name, kind(*arguments, **settings)(x))

    def keep(self, name, y):
        for part in tf.nest.flatten(y):
            self.outputs[f"{name}_{len(self.outputs)}"] = part

    def model(self):
        return self.keras.Model(self.inputs, self.outputs)


def vectors(build, layers):
    x, y = build.input("x", normal(3, 4)), build.input("y", normal(3, 4))
    build.add("ELU LeakyReLU PReLU ReLU Softmax ThresholdedReLU Identity Flatten", x)
    build.add("ActivityRegularization BatchNormalization LayerNormalization", x)
    build.add("UnitNormalization RMSNormalization", x)
    build.add("Dense TernaryDense RepeatVector GroupNormalization Rescaling", x, 2)
    build.add("Dropout AlphaDropout GaussianDropout GaussianNoise", x, 0.5)
    build.add("Add Average Concatenate Maximum Minimum Multiply Subtract", [x, y])
    build.add("Dot", [x, y], 1)
    build.add("Reshape", x, (2, 2))
    build.add("EinsumDense", x, "ab,bc->ac", 3, bias_axes="c")
    build.add("Normalization", x, mean=1.0, variance=4.0)
    build.add("Discretization", x, [-1.0, 0.0, 1.0])
    build.add("SpectralNormalization", x, layers.Dense(3))
    for name in ("hard_sigmoid", "gelu", "selu", "swish", "softsign", "exponential"):
        build.add("Activation", x, name)
    build.keep("nested", build.keras.Sequential([layers.Dropout(0.5), layers.Dense(2)])(x))
    if build.is_limited:
        return
    build.keep("operators", (x * 2 - y)[:, 1:3])
    if build.is_keras2:
        build.keep("functions", tf.concat([tf.nn.relu(x), tf.reduce_mean(y, 1, True)], 1))
        ragged = tf.RaggedTensor.from_tensor(x)
        build.keep("ragged", (ragged * 2).to_tensor())
        columns = [tf.feature_column.numeric_column("x", 4)]
        build.add("DenseFeatures", {"x": x}, columns)
    else:
        ops = build.keras.ops
        build.keep("functions", ops.concatenate([ops.relu(x), ops.mean(y, 1, True)], 1))
        build.add("Lambda", x, build.keras.activations.tanh)


def images(build, layers):
    for rank in (1, 2, 3):
        x = build.input(f"x{rank}", normal(3, *[6] * rank, 4))

        def named(kinds, rank=rank):
            return " ".join(kind.replace("#", f"{rank}D") for kind in kinds.split())

        build.add(named("Conv# Conv#Transpose SeparableConv# LocallyConnected#"), x, 2, 3)
        build.add(named("DepthwiseConv# AveragePooling# MaxPooling# UpSampling#"), x, 2)
        build.add(named("ZeroPadding# Cropping# AdaptiveAveragePooling# AdaptiveMaxPooling#"), x, 2)
        build.add(named("GlobalAveragePooling# GlobalMaxPooling#"), x)
        build.add(named("SpatialDropout#"), x, 0.5)
        build.add(named("Conv#"), x, 2, 3, data_format="channels_first")
    build.add("Conv2D", build.inputs["x2"], 4, 3, groups=2)
    x = build.input("pixels", _RANDOM.uniform(0, 255, (3, 16, 16, 3)).astype(np.float32))
    build.add("Permute", x, (2, 1, 3))
    build.add("CenterCrop RandomCrop Resizing", x, 6, 5)
    build.add("RandomFlip AugMix AutoContrast CutMix MixUp Mosaic RandAugment", x)
    build.add("RandomElasticTransform RandomErasing RandomGaussianBlur RandomGrayscale", x)
    build.add("RandomInvert RandomPerspective ContrastLimitedAdaptiveHistogramEqualization", x)
    build.add("RandomContrast RandomRotation RandomZoom RandomHeight", x, 0.3)
    build.add("RandomWidth RandomHue RandomShear", x, 0.3)
    if not build.is_limited:
        build.add("RandomSaturation RandomSharpness Solarization", x, 0.3)
        build.add("RandomBrightness RandomColorDegeneration", x, 0.3)
        build.add("RandomPosterization", x, 3)
    build.add("RandomTranslation", x, 0.3, 0.3)
    build.add("RandomColorJitter", x, brightness_factor=0.3)
    build.add("MaxNumBoundingBoxes", x, 4)
    if not (build.is_keras2 or build.is_limited):  # Alone, Equalization makes a cycle.
        build.add("Pipeline", x, [layers.RandomFlip(), layers.Equalization()])


def sequences(build, layers):
    x = build.input("x", normal(3, 5, 4), is_open=True)
    build.add("SimpleRNN LSTM GRU", x, 3, dropout=0.5, return_state=True)
    build.add("GRU", x, 3, reset_after=False, go_backwards=True, return_sequences=True)
    build.add("Bidirectional", x, layers.LSTM(2, recurrent_activation="hard_sigmoid"))
    cells = [layers.SimpleRNNCell(2), layers.LSTMCell(3), layers.GRUCell(2)]
    build.add("RNN", x, layers.StackedRNNCells(cells))
    build.add("TimeDistributed", x, layers.Dense(2))
    build.add("AdditiveAttention" if build.is_limited else "Attention AdditiveAttention", [x, x])
    build.keep("MultiHeadAttention", layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True))
    if not build.is_keras2:
        build.keep("GroupQueryAttention", layers.GroupQueryAttention(2, 4, 2)(x, x))
    for rank in (1, 2, 3):
        frames = build.input(f"frames{rank}", normal(3, 2, *[3] * rank, 2))
        build.add(f"ConvLSTM{rank}D", frames, 2, 2)
    build.add("MelSpectrogram", build.input("sound", normal(3, 128)), 32, 16, num_mel_bins=4)
    build.add("STFTSpectrogram", build.input("channel", normal(3, 128, 1)), frame_length=32)


def masks(build, layers):
    """Keras 3 gave masks another meaning after each of these."""
    ids = np.array([[1, 2, 3, 0, 0], [4, 4, 1, 2, 0], [3, 1, 0, 0, 0]], np.int32)
    words = layers.Embedding(5, 3, mask_zero=True)(build.input("words", ids))
    tags = layers.Embedding(5, 3, mask_zero=True)(build.input("tags", ids[::-1].copy()))
    plain = layers.Embedding(5, 3)(build.inputs["tags"])
    for kind in (layers.Add, layers.Multiply, layers.Concatenate):
        for other in (tags, plain):
            build.add("GlobalAveragePooling1D", kind()([words, other]))
    build.add("LSTM", layers.TimeDistributed(layers.Dense(2))(words), 2)
    steps = build.input("steps", np.where(ids[..., None], normal(3, 5, 2), np.float32(-1)))
    build.add("GRU", layers.Masking(-1.0)(steps), 2)
    build.add("ReversibleEmbedding", build.inputs["words"], 5, 3)


def tokens(build, layers):
    text = build.input("text", np.array([["The cat sat."], ["naïve dog"], [""]]))
    word = build.input("word", np.array([["cat"], ["dog"], ["naïve"]]))
    ids = build.input("ids", np.array([[1], [3], [0]]))
    build.add("TextVectorization", text, vocabulary=WORDS, output_sequence_length=4)
    build.add("TextVectorization", text, vocabulary=WORDS, output_mode="count")
    build.add("StringLookup", word, vocabulary=WORDS)
    for words in (WORDS[:2], WORDS[1:]) * (build.suffix == ".keras"):  # They become assets.
        (adapted := layers.StringLookup()).adapt(tf.constant(words))
        build.keep("adapted", adapted(word))
    build.add("StringLookup", ids, vocabulary=WORDS, invert=True)
    build.add("IntegerLookup", ids, vocabulary=[3, 7, 1], output_mode="one_hot")
    build.add("Hashing", word, 7)
    build.add("HashedCrossing", (word, ids), 7)
    build.add("CategoryEncoding", ids, 4)


def built(keras, group, suffix=".keras"):
    build = Builder(keras, suffix)
    globals()[group](build, keras.layers)
    return build


def uncovered(keras):
    """The built-in layers that are in no model, and that have no reason to be left out."""
    models = [built(keras, group).model() for group in GROUPS]
    used = {type(layer) for model in models for layer in model._flatten_layers()}
    kinds = {kind for kind in vars(keras.layers).values() if inspect.isclass(kind)}
    kinds = {kind for kind in kinds if issubclass(kind, keras.layers.Layer)}
    return sorted({kind.__name__ for kind in kinds - used} - LEFT_OUT.keys())


def save(keras, path):
    keras.utils.set_random_seed(0)
    build = built(keras, path.stem, path.suffix)
    model = build.model()
    for weight in model.weights:  # Zeros and ones would hide a weight that is not loaded.
        if "float" in str(getattr(weight, "dtype", "")):
            weight.assign(weight + _RANDOM.uniform(0, 0.2, weight.shape).astype(np.float32))
    model.save(str(path))
    inputs = {name: tf.constant(value) for name, value in build.values.items()}
    np.savez(f"{path}.inputs.npz", **build.values)
    unlisted = {"SpectralNormalization": keras.layers.SpectralNormalization}  # In Keras 2.
    answers = keras.models.load_model(str(path), unlisted).predict(inputs, verbose=0)
    np.savez(f"{path}.outputs.npz", **answers)


if __name__ == "__main__":
    package, *paths = sys.argv[1:]
    keras = importlib.import_module(package)
    for path in paths:
        save(keras, Path(path))
    if not paths:
        print(*uncovered(keras))
