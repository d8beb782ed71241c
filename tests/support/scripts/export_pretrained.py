"""Save a pretrained text encoder or image classifier as a SavedModel. This needs Keras 2."""

import sys

import tensorflow as tf
import transformers

name, folder = sys.argv[1:]
if hasattr(transformers.AutoConfig.from_pretrained(name), "vocab_size"):
    model, output = transformers.TFAutoModel.from_pretrained(name), "last_hidden_state"
    specs = [tf.TensorSpec([None, None], tf.int32, key) for key in ("input_ids", "attention_mask")]
else:
    model, output = transformers.TFAutoModelForImageClassification.from_pretrained(name), "logits"
    specs = [tf.TensorSpec([None, 3, 224, 224], name="pixel_values")]


@tf.function(input_signature=specs, autograph=False)
def serve(*inputs):
    named = {spec.name: value for spec, value in zip(specs, inputs, strict=True)}
    return {output: model(**named)[output]}


tf.saved_model.save(model, folder, serve)
