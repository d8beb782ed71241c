"""Recurrent nets and generators after `serving --target host`, beside stock and the peers."""

import argparse
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import graphwright
from benchmarks import models, peers
from benchmarks.peers import CLOSE, EXACT, LITE, ONNX, STOCK, Inputs
from benchmarks.timing import show_header, show_row, spread
from tests.support import keras_models

BATCH, STEPS = 32, 64
GENERATORS = {
    "distilgpt2, 16 tokens": ("distilbert/distilgpt2",),
    "distilgpt2, one step": ("distilbert/distilgpt2", "--step"),
    "whisper-tiny": ("openai/whisper-tiny",),
}
GROUPS = ("keras", "corpus", "generators")


def keras_cases(scratch):
    """Each with a request of one row, and one of a batch. A row of ids ends in padding."""
    rng = np.random.default_rng(0)
    for version in (2, 3):
        for name, (_, shape) in keras_models.RECURRENT.items():
            title, files = f"Keras {version}, {name}", []
            for rows in (1, BATCH):
                if len(shape) == 1:
                    is_word = np.arange(STEPS) < rng.integers(STEPS // 2, STEPS, (rows, 1))
                    x = np.int32(rng.integers(1, keras_models.WORDS, (rows, STEPS)) * is_word)
                else:
                    x = rng.standard_normal((rows, STEPS, shape[1]), np.float32)
                files.append(_saved(scratch / f"{rows}.npz", x=x))
            yield title, models.recurrent(name, version), Inputs([], files, None)


def corpus_cases(scratch):
    if not (corpus := os.environ.get("GRAPHWRIGHT_CORPUS")):
        return
    rng = np.random.default_rng(0)
    sound = np.array(tf.audio.encode_wav(rng.uniform(0.1, 0.2, (16_000, 1)).astype("f"), 16_000))
    for name in ("Basic_LSTM_S", "LSTM_S"):
        request = _saved(scratch / "sound.npz", wav_data=sound.item())
        stock = Path(corpus, f"ARM-software__ML-KWS-for-MCU/{name}.pb")
        yield f"Keywords, {name}", stock, Inputs([], [request], None)
    for name in ("gru", "lstm"):
        images = {rows: rng.random((rows, 784), np.float32) for rows in (1, BATCH)}
        files = [
            _saved(scratch / f"{n}.npz", X=x, keep_prob=np.float32(1)) for n, x in images.items()
        ]
        stock = Path(corpus, f"onnx__tensorflow-onnx/{name}.pb")
        yield f"Unrolled {name.upper()}", stock, Inputs([], files, None)
    text = {"inputs": rng.integers(2, 100, (1, STEPS)), "lengths": [STEPS], "training": False}
    stock = Path(corpus, "sertiscorp__thai-word-segmentation/saved_model")
    yield "Thai words", stock, Inputs([], [_saved(scratch / "text.npz", **text)], None)


def generator_cases(scratch):
    """Calibration does not see the input that is timed."""
    for title, arguments in GENERATORS.items():
        stock = models.generator(*arguments)
        request, *samples = sorted(stock.glob("assets.extra/inputs_*.npz"))
        yield title, stock, Inputs(samples, [_saved(scratch / "in.npz", **np.load(request))], None)


def _saved(path, **inputs):
    np.savez(path, **inputs)
    return path


def compare(stock, inputs, scratch, *, has_peers):
    """A peer that cannot convert the model is left out."""
    paths = {STOCK: stock, EXACT: scratch / f"exact{stock.suffix}"}
    graphwright.rewrite(stock, "serving", target="host", output=paths[EXACT])
    if inputs.samples:
        paths[CLOSE], check = scratch / "close", graphwright.Check(samples=inputs.samples)
        pipeline = "serving lower_precision"
        graphwright.rewrite(stock, pipeline, target="host", output=paths[CLOSE], check=check)
    if has_peers and stock.is_dir():
        for name, convert in ((ONNX, models.onnx_file), (LITE, models.lite_file)):
            try:
                path = convert(stock)
                with peers.started({name: path}) as process:
                    for request in inputs.requests:
                        peers.first_calls(process, request)
            except (subprocess.CalledProcessError, graphwright.GraphwrightError):
                continue
            paths[name] = path
    return peers.race(paths, inputs, has_choices=False)


def show(title, race):
    for row in race.rows:
        cells = {name: f"{row.gain(name):.2f} ({e:.2%})" for name, e in row.errors.items()}
        show_row(
            *(f"{title}, {row.shape}", spread(row.seconds[STOCK])),
            *(cells.get(name, "") for name in (EXACT, CLOSE, ONNX, LITE)),
            race.starts[STOCK] / race.starts[EXACT],
            f"{row.memory[EXACT] / row.memory[STOCK]:.0%}",
        )


def show_means(races):
    for place, title in ((slice(1), "one row"), (slice(1, None), "batches"), (slice(None), "all")):
        rows = [row for race in races for row in race.rows[place]]
        gains = [
            [row.gain(n) for row in rows if n in row.errors] for n in (EXACT, CLOSE, ONNX, LITE)
        ]
        means = (f"{statistics.geometric_mean(g):.2f} of {len(g)}" if g else "" for g in gains)
        show_row(f"Geometric mean, {title}", "", *means, "", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"among {', '.join(GROUPS)}; by default all")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    asked, cases = parser.parse_args(), (keras_cases, corpus_cases, generator_cases)
    peers.show_machine()
    for group, listed in zip(GROUPS, cases, strict=True):
        if group not in (asked.groups or GROUPS):
            continue
        titles = "Times quicker (RMS error)", "Stock, ms", EXACT, CLOSE, ONNX, LITE
        show_header(*titles, "First result, times sooner", "Memory")
        races = []
        with tempfile.TemporaryDirectory() as requests:
            for title, stock, inputs in listed(Path(requests)):
                with tempfile.TemporaryDirectory() as scratch:
                    races.append(compare(stock, inputs, Path(scratch), has_peers=not asked.alone))
                show(title, races[-1])
        show_means(races)


if __name__ == "__main__":
    main()
