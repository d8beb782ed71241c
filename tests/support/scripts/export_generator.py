"""Save a pretrained text or speech model's greedy decoding as a SavedModel, with Keras 2.

The arguments are NAME FOLDER, and then `--step` for just one step of a text model, with its cache.
Some inputs are saved in the folder too, as `assets.extra/inputs_N.npz`, each with one row.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import transformers

PROMPT_TOKENS, NEW_TOKENS = 8, 16
PROMPTS = (
    "The best way to deploy a machine learning model is to",
    "When the rain had stopped, the children went out to",
    "Prices rose again in March, according to figures that were",
    "To make the sauce, melt the butter in a small pan",
    "The river runs north for two hundred miles before it",
    "I am writing to ask whether you could send me the",
    "In the second half, the home side scored twice and",
    "A function that calls itself is said to be recursive",
    "Scientists have long wondered why some birds fly south in",
)


def whole(model, specs, **settings):
    @tf.function(input_signature=specs)
    def serve(first, *masks):
        named = {spec.name: mask for spec, mask in zip(specs[1:], masks, strict=True)}
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, **settings}
        return {"tokens": model.generate(first, **named, **options)}

    return serve


def speech(name, config):
    model = transformers.TFAutoModelForSpeechSeq2Seq.from_pretrained(name)
    specs = [tf.TensorSpec([1, config.num_mel_bins, 3000], name="input_features")]
    # English, to be transcribed, without timestamps. TensorFlow's port cannot leave one open.
    forced = list(enumerate((50259, 50359, 50363), start=1))
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    seconds = np.arange(48_000) / 16_000
    tones = (np.sin(2 * np.pi * (pitch + 100 * seconds) * seconds) / 3 for pitch in (200, 500))
    inputs = [dict(extract(tone, sampling_rate=16_000, return_tensors="np")) for tone in tones]
    return model, whole(model, specs, forced_decoder_ids=forced), inputs


def text(name, config, *, is_step):
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    rows = (np.int32([tokenize(prompt).input_ids[:PROMPT_TOKENS]]) for prompt in PROMPTS)
    inputs = [{"input_ids": row, "attention_mask": np.ones_like(row)} for row in rows]
    specs = [tf.TensorSpec([None, PROMPT_TOKENS], tf.int32, key) for key in inputs[0]]
    if config.is_encoder_decoder:
        model = transformers.TFAutoModelForSeq2SeqLM.from_pretrained(name)
        return model, whole(model, specs), inputs
    model = transformers.TFAutoModelForCausalLM.from_pretrained(name)
    if not is_step:
        return model, whole(model, specs, pad_token_id=config.eos_token_id), inputs
    for each in inputs:
        earlier, each["input_ids"] = np.split(each["input_ids"], [-1], 1)
        each["past"] = np.stack(model(earlier, use_cache=True).past_key_values)
    return model, one_step(model, inputs[0]["past"].shape), inputs


def one_step(model, cache):
    layers, parts, _, heads, _, depth = cache
    specs = [
        tf.TensorSpec([None, 1], tf.int32, "input_ids"),
        tf.TensorSpec([None, None], tf.int32, "attention_mask"),
        tf.TensorSpec([layers, parts, None, heads, None, depth], name="past"),
    ]

    @tf.function(input_signature=specs)
    def serve(ids, mask, past):
        found = model(ids, attention_mask=mask, past_key_values=tf.unstack(past), use_cache=True)
        return {"logits": found.logits, "present": tf.stack(found.past_key_values)}

    return serve


def main(name, folder, *options):
    config = transformers.AutoConfig.from_pretrained(name)
    if config.model_type == "whisper":
        model, serve, inputs = speech(name, config)
    else:
        model, serve, inputs = text(name, config, is_step="--step" in options)
    tf.saved_model.save(tf.train.Checkpoint(weights=model.variables), folder, serve)
    (extras := Path(folder, "assets.extra")).mkdir()
    for number, values in enumerate(inputs):
        np.savez(extras / f"inputs_{number}.npz", **values)


main(*sys.argv[1:])
