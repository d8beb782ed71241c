"""Save the greedy decoding of a pretrained text or speech model as a SavedModel, with Keras 2."""

import sys

import tensorflow as tf
import transformers

PROMPT_TOKENS, NEW_TOKENS = 8, 16

name, folder = sys.argv[1:]
config = transformers.AutoConfig.from_pretrained(name)
specs = [tf.TensorSpec([None, PROMPT_TOKENS], tf.int32, k) for k in ("input_ids", "attention_mask")]
settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
if config.model_type == "whisper":
    model = transformers.TFAutoModelForSpeechSeq2Seq.from_pretrained(name)
    specs = [tf.TensorSpec([1, config.num_mel_bins, 3000], name="input_features")]
    # English, to be transcribed, without timestamps. TensorFlow's port cannot leave one open.
    settings["forced_decoder_ids"] = list(enumerate((50259, 50359, 50363), start=1))
elif config.is_encoder_decoder:
    model = transformers.TFAutoModelForSeq2SeqLM.from_pretrained(name)
else:
    model = transformers.TFAutoModelForCausalLM.from_pretrained(name)
    settings["pad_token_id"] = config.eos_token_id


@tf.function(input_signature=specs)
def serve(first, *masks):
    named = {spec.name: mask for spec, mask in zip(specs[1:], masks, strict=True)}
    return {"tokens": model.generate(first, **named, **settings)}


weights = tf.train.Checkpoint(weights=model.variables)
tf.saved_model.save(weights, folder, serve)
