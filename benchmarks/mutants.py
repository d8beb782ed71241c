"""How many faults verification catches, and whether it rejects correct rewrites.

Real models are taken from the folder that GRAPHWRIGHT_CORPUS names, if it is set.
"""

import random
from collections import Counter

import numpy as np
import tensorflow as tf
from tensorflow.python.grappler import tf_optimizer

import graphwright
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_rewriters.pipeline.presets import PRESETS
from tests import corpus, mutants
from tests.graphs import v1
from tests.random_graphs import random_graph

GENERATED_GRAPHS = 60
MUTANTS_OF_A_KIND = {"generated": 1, "real": 4}
ORACLE_INPUTS = 100
WAV = "wav"
REAL_MODELS = {
    "ARM-software__ML-KWS-for-MCU/DNN_S.pb": ("labels_softmax", "wav_data", WAV),
    "ARM-software__ML-KWS-for-MCU/DS_CNN_S.pb": ("labels_softmax", "wav_data", WAV),
    "ARM-software__ML-KWS-for-MCU/Basic_LSTM_S.pb": ("labels_softmax", "wav_data", WAV),
    "onnx__tensorflow-onnx/ae0.pb": ("output", "X", (2, 784)),
    "onnx__tensorflow-onnx/fc-layers.pb": ("output", "X", (2, 784)),
    "dotnet__machinelearning-testdata/cifar_frozen.pb": ("Output", "Input", (2, 32, 32, 3)),
    "uTensor__utensor_cgen/simple_mnist.pb": ("y_pred", "x", (10, 784)),
    "uTensor__utensor_cgen/quant_mnist.pb": ("y_pred", "x", (2, 784)),
    "Saafke__FSRCNN_Tensorflow/FSRCNN-small_x2.pb": (
        "NCHW_output",
        "IteratorGetNext",
        (1, 9, 9, 1),
    ),
}


def subjects():
    for seed in range(GENERATED_GRAPHS):
        stateful = seed % 3 == 0
        outputs = ["y", "train"] if stateful else ["y"]
        feeds = mutants.random_graph_feeds(ORACLE_INPUTS)
        yield "generated", random_graph(seed, stateful=stateful), outputs, feeds
    rng = np.random.default_rng(12345)
    for path, (output, name, shape) in REAL_MODELS.items() if corpus.ROOT else ():
        if shape == WAV:
            noise = (rng.normal(size=(16_000, 1)) * rng.random() / 3 for _ in range(ORACLE_INPUTS))
            values = [tf.audio.encode_wav(sound, 16_000).numpy() for sound in noise]
        else:
            values = [
                rng.normal(size=shape) * rng.choice([0.1, 1, 10]) for _ in range(ORACLE_INPUTS)
            ]
        graph_def = v1.GraphDef.FromString((corpus.ROOT / path).read_bytes())
        yield "real", graph_def, [output], [{f"{name}:0": value} for value in values]


def grappler_folded(graph_def, outputs):
    """Grappler's constant folding, inlining and pruning, as a rewrite made by someone else."""
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
        for name in outputs:
            graph.add_to_collection("train_op", graph.get_operation_by_name(name))
        meta_graph = v1.train.export_meta_graph()
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.optimizers.extend(["function", "constfold", "dependency"])
    return tf_optimizer.OptimizeGraph(config, meta_graph)


def main() -> None:
    rng = random.Random(0)
    matter, caught, correct = Counter(), Counter(), Counter()
    for source, graph_def, outputs, feeds in subjects():
        expected = mutants.observe(graph_def, outputs, feeds)
        for kind in list(mutants.KINDS) * MUTANTS_OF_A_KIND[source]:
            mutant = mutants.mutate(graph_def, kind, rng)
            if mutant and mutants.behaves_differently(
                expected, mutants.observe(mutant, outputs, feeds)
            ):
                verdict = graphwright.verify(graph_def, mutant, outputs=outputs).verdict
                matter.update([kind, source, "all"])
                if verdict == Verification.VERDICT_DIFFERENT:
                    caught.update([kind, source, "all"])
        rewrites = [
            graphwright.rewrite(graph_def, pipeline, outputs=outputs, verify="off").model
            for pipeline in ("prune", *PRESETS)
        ]
        for rewritten in (*rewrites, grappler_folded(graph_def, outputs)):
            verification = graphwright.verify(graph_def, rewritten, outputs=outputs)
            correct[Verification.Verdict.Name(verification.verdict)] += 1
            if verification.verdict != Verification.VERDICT_EQUIVALENT:
                print(verification.reason, verification.difference.input)
    for key in (*mutants.KINDS, "generated", "real", "all"):
        if matter[key]:
            print(f"{key:18} {caught[key]:4} of {matter[key]:4}  {caught[key] / matter[key]:.1%}")
    print("Verdicts on correct rewrites:", dict(correct))


if __name__ == "__main__":
    main()
