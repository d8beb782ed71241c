"""Save a pretrained text encoder as a SavedModel. This runs in an environment with Keras 2."""

import sys

import tensorflow as tf
from transformers import TFAutoModel

name, folder = sys.argv[1:]
encoder = TFAutoModel.from_pretrained(name)
tokens = tf.TensorSpec([None, None], tf.int32)


@tf.function(input_signature=[tokens, tokens], autograph=False)
def embed(input_ids, attention_mask):
    states = encoder(input_ids=input_ids, attention_mask=attention_mask)
    return {"embeddings": states.last_hidden_state}


tf.saved_model.save(encoder, folder, embed)
