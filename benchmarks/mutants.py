"""How many faults verification catches, and whether it rejects correct rewrites.

Real models are taken from the folder that GRAPHWRIGHT_CORPUS names, if it is set.
"""

import random
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.grappler import tf_optimizer

import graphwright
from benchmarks import hidden_faults
from graphwright_protos.v1.report_pb2 import Verification
from graphwright_rewriters.pipeline.presets import PRESETS
from tests.support import corpus, mutants
from tests.support.default_settings import deployed_answers
from tests.support.graphs import run, v1
from tests.support.random_graphs import random_graph

GENERATED_GRAPHS = 60
GRAPHS_WITH_HIDDEN_FAULTS = 30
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


def hidden_mutants(rng, folder):
    """Each kind, right model and faulty model whose difference plain TensorFlow shows."""
    drawn = map(random_graph, range(GRAPHS_WITH_HIDDEN_FAULTS))
    x = np.random.default_rng(12345).normal(size=(ORACLE_INPUTS, 4)).astype(np.float32)
    graphs = [graph for graph in drawn if runs_by_default(graph, x)]
    kinds = {
        "amplified": hidden_faults.amplified,
        "default settings": hidden_faults.under_default_settings,
    }
    pairs = [(kind, *make(graph, rng)) for graph in graphs for kind, make in kinds.items()]
    answers = deployed_answers({i: (wrong, x) for i, (_, _, wrong) in enumerate(pairs)})
    for number, (kind, right, wrong) in enumerate(pairs):
        seen = [None if isinstance(a.value, str) else [a.value] for a in answers[number].values()]
        expected = [run(right, "y:0", x=x)]
        if any(mutants.behaves_differently(expected, actual) for actual in seen):
            yield kind, right, wrong
    for number, graph in enumerate(graphs):
        pair = hidden_faults.swapped_keys(graph, rng, Path(folder, str(number)))
        if mutants.behaves_differently(*(served(model, a=x, b=x[::-1]) for model in pair)):
            yield "swapped keys", *pair


def runs_by_default(graph_def, x):
    """TensorFlow fails on a few nests of loops and branches, with or without its optimizers."""
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            tf.import_graph_def(graph_def, {"training": tf.constant(False)}, name="")
            session.run("y:0", {"x:0": x})
        run(graph_def, "y:0", x=x, training=False)
    except tf.errors.OpError:
        return False
    return True


def served(folder, **inputs):
    with tf.Graph().as_default(), v1.Session() as session:
        signature = v1.saved_model.load(session, ["serve"], str(folder)).signature_def
        names = signature["serving_default"]
        fetches = [names.outputs[key].name for key in sorted(names.outputs)]
        return session.run(fetches, {names.inputs[key].name: v for key, v in inputs.items()})


def main() -> None:
    rng = random.Random(0)
    matter, caught, correct = Counter(), Counter(), Counter()

    def count(labels, *models, **options):
        matter.update([*labels, "all"])
        if graphwright.verify(*models, **options).verdict == Verification.VERDICT_DIFFERENT:
            caught.update([*labels, "all"])

    for source, graph_def, outputs, feeds in subjects():
        if (expected := mutants.observe(graph_def, outputs, feeds)) is None:
            continue  # TensorFlow itself fails on it, so nothing tells what is right.
        for kind in list(mutants.KINDS) * MUTANTS_OF_A_KIND[source]:
            mutant = mutants.mutate(graph_def, kind, rng)
            if mutant and mutants.behaves_differently(
                expected, mutants.observe(mutant, outputs, feeds)
            ):
                count([kind, source], graph_def, mutant, outputs=outputs)
        rewrites = [
            graphwright.rewrite(graph_def, pipeline, outputs=outputs, verify="off").model
            for pipeline in ("prune", *PRESETS)
        ]
        for rewritten in (*rewrites, by_grappler := grappler_folded(graph_def, outputs)):
            author = "Grappler" if rewritten is by_grappler else "ours"
            verification = graphwright.verify(graph_def, rewritten, outputs=outputs)
            correct[author, Verification.Verdict.Name(verification.verdict)] += 1
            if verification.verdict != Verification.VERDICT_EQUIVALENT:
                print(author, verification.reason, verification.difference.input)
    with tempfile.TemporaryDirectory() as folder:
        for kind, right, wrong in hidden_mutants(rng, folder):
            count([kind, "generated"], right, wrong, outputs=[] if kind == "swapped keys" else "y")
    for key in sorted(matter, key=lambda key: (key == "all", key in MUTANTS_OF_A_KIND)):
        print(f"{key:18} {caught[key]:4} of {matter[key]:4}  {caught[key] / matter[key]:.1%}")
    print("Verdicts on rewrites:", dict(correct))


if __name__ == "__main__":
    main()
