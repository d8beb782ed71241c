"""Under the target `gpu`, the presets name no CPU kernel and make no choice timed on one."""

import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from graphwright_rewriters import engine
from graphwright_rewriters.options import Options
from graphwright_rewriters.targets import Target
from tests.support.graphs import of_x, ops, v1, weights
from tests.support.saved_models import matrix, save

pytestmark = pytest.mark.may_not_fire

TIMED_ON_A_CPU = {
    *("downsample_early", "fold_transposes", "batch_towers", "forward_nans"),
    *("fuse_kernels", "join_projections", "expose_gelu"),
}


def network(x):
    """It gives each of those passes something to do."""
    x = tf.nn.avg_pool2d(tf.nn.conv2d(x, weights(1, 1, 3, 32), 1, "SAME"), 2, 2, "VALID")
    for seed in range(5):
        x = tf.nn.conv2d(x, weights(1, 1, 32, 32, seed=seed), 1, "SAME")
        x = tf.nn.relu6(tf.nn.bias_add(x, weights(32)) * 0.5)
    x = tf.reduce_mean(x, [1, 2])
    x = tf.concat([tf.tanh(x @ weights(32, 128, seed=seed)) for seed in range(4)], 1)
    x = tf.nn.gelu(tf.matmul(x, weights(256, 512), transpose_b=True) + weights(256))
    heads = (tf.reshape(x @ weights(256, 256, seed=seed), [-1, 4, 8, 8]) for seed in range(2))
    return tf.multiply(*(tf.transpose(head, [0, 2, 1, 3]) for head in heads))


def rewritten(files, pipeline, target):
    options = Options(pipeline=pipeline, target=Target.named(target), verify="off")
    files, report = engine.rewrite(files, options)
    return files, {step.name for step in report.passes if step.changes}


@pytest.mark.parametrize("preset", ["inference", "serving"])
def test_a_preset_leaves_standard_ops_that_any_device_may_run(preset):
    files = {"m.pb": of_x(network, (None, 4, 4, 3)).SerializeToString()}
    assert rewritten(files, "serving", "portable")[1] >= TIMED_ON_A_CPU
    result, fired = rewritten(files, preset, "gpu")
    [after] = (v1.GraphDef.FromString(bytes(content)) for content in result.values())
    assert "fold_affine" in fired
    assert fired.isdisjoint(TIMED_ON_A_CPU)
    assert not [node.name for node in after.node if node.device or node.op.startswith("_")]


@pytest.mark.parametrize(("target", "kept"), [("portable", 0), ("gpu", 1)])
def test_a_fused_product_is_taken_apart_only_for_a_cpu(tmp_path, target, kept):
    folder = save(tmp_path, lambda x, w, b: x @ w + b, (None, 64), w=matrix(64, 64), b=matrix(64))
    paths = filter(lambda path: path.is_file(), folder.rglob("*"))
    files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    fused, _ = rewritten(files, "serving(keep_constants=true)", "portable")
    result, _ = rewritten(fused, "inference", target)
    [meta_graph] = SavedModel.FromString(bytes(result["saved_model.pb"])).meta_graphs
    assert ops(meta_graph.graph_def).get("_FusedMatMul", 0) == kept
