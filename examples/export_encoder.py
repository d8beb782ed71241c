"""Export a pretrained sentence encoder as the SavedModel `encoder/`, with a request for it."""

import json
from pathlib import Path

import tensorflow as tf
from transformers import AutoTokenizer, TFAutoModel

NAME = "sentence-transformers/all-MiniLM-L6-v2"
KEYS = ("input_ids", "attention_mask")

model = TFAutoModel.from_pretrained(NAME)


@tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32, key) for key in KEYS])
def embed(input_ids, attention_mask):
    tokens = model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
    mask = tf.cast(attention_mask, tf.float32)[..., None]
    return {"embedding": tf.reduce_sum(tokens * mask, 1) / tf.reduce_sum(mask, 1)}


tf.saved_model.save(model, "encoder", embed)

encoded = AutoTokenizer.from_pretrained(NAME)(["Which train leaves first for the coast?"])
Path("request.json").write_text(json.dumps({"inputs": {key: encoded[key] for key in KEYS}}))
