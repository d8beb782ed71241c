"""TFLite files, made and run without Graphwright."""

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter


def converted(folder, **settings):
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder))
    for name, value in settings.items():
        setattr(converter, name, value)
    return converter.convert()


def with_flex_ops(folder):
    ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    return converted(folder, target_spec=tf.lite.TargetSpec(supported_ops=ops))


def under_litert(path, key="serving_default", **inputs):
    runner = Interpreter(str(path)).get_signature_runner(key)
    return runner(**{name: np.asarray(value) for name, value in inputs.items()})
