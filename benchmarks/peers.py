"""What `tune --target host` writes, by turns with stock TensorFlow, ONNX Runtime and OpenVINO."""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tensorflow.python.saved_model.loader_impl import parse_saved_model

from benchmarks import models
from benchmarks.contender import THREADS
from benchmarks.timing import show_header, show_row, speedup, spread
from graphwright_rewriters.support.limits import TUNE_SECONDS
from graphwright_rewriters.targets import Target
from tests.support.installs import SCRIPTS, python_of


class Case(NamedTuple):
    source: str
    batch: int
    is_convolutional: bool = False


CASES = {
    "all-MiniLM-L6-v2": Case("sentence-transformers/all-MiniLM-L6-v2", 16),
    "resnet-50": Case("microsoft/resnet-50", 8, is_convolutional=True),
    "ViT": Case("google/vit-base-patch16-224", 8),
    "MobileNetV2": Case("MobileNetV2", 8, is_convolutional=True),
    "EfficientNetB0": Case("EfficientNetB0", 8, is_convolutional=True),
    "ranking": Case("ranking", 256),
}
MAX_ERROR, MIN_AGREEMENT = 0.02, 0.95
STOCK, EXACT, CLOSE, AGREEING = "Stock", "Ours, exact", "Ours, 2%", "Ours, same choice"
BUDGETS = {
    EXACT: [],
    CLOSE: ["--max-error", f"{MAX_ERROR:.0%}"],
    AGREEING: ["--min-agreement", f"{MIN_AGREEMENT:.0%}"],
}
ONNX, VINO, VINO_DEFAULT = "ONNX Runtime", "OpenVINO, float32", "OpenVINO, default"
PEERS = {ONNX: "onnxruntime", VINO: "openvino-float32", VINO_DEFAULT: "openvino"}
LITE = "LiteRT"
INSTRUCTIONS = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16")
SHORT_TOKENS = 32
# A request gets as many turns as stock takes so many seconds for, within these bounds.
RACE_SECONDS, MIN_TURNS, MAX_TURNS = 6, 3, 9


class Inputs(NamedTuple):
    samples: list[Path]
    """For calibration. The others have no row in common with them."""
    requests: list[Path]
    held_out: Path


class Row(NamedTuple):
    """One request, by contender."""

    shape: str
    seconds: dict[str, list[float]]
    errors: dict[str, float]
    memory: dict[str, int]

    def gain(self, name):
        return speedup(self.seconds[STOCK], self.seconds[name])

    def quickest(self, *names):
        """Among those that ran and are within the budget."""
        close = [name for name in names if self.errors.get(name, np.inf) <= MAX_ERROR]
        return max(close, key=self.gain, default=STOCK)

    def ours_within_budget(self):
        """We are held to the budget on the raced input, as the peers are."""
        return CLOSE if self.quickest(CLOSE) == CLOSE else EXACT


class Race(NamedTuple):
    rows: list[Row]
    starts: dict[str, float]
    agreement: dict[str, float]


def write_sets(case, stock, scratch):
    """The files to calibrate on, and one to hold out. Random weights get random inputs."""
    given, held_out = scratch / "given.npz", scratch / "held_out.npz"
    inputs = parse_saved_model(str(stock)).meta_graphs[0].signature_def["serving_default"].inputs
    if "/" not in case.source:
        [(key, info)], rng = inputs.items(), np.random.default_rng(1)
        shape = 4 * case.batch, *(dim.size for dim in info.tensor_shape.dim[1:])
        for path in (given, held_out):
            np.savez(path, **{key: rng.standard_normal(shape, np.float32)})
        return [given], held_out
    command = [python_of("exporter"), SCRIPTS / "real_inputs.py", case.source]
    subprocess.run([*command, given, held_out, "--long"], check=True, capture_output=True)
    if "input_ids" not in inputs:
        return [given], held_out
    subprocess.run([*command, short := scratch / "short.npz"], check=True, capture_output=True)
    return [short, given], held_out


def write_inputs(case, stock, scratch):
    samples, held_out = write_sets(case, stock, scratch)
    rows = dict(np.load(held_out))
    batch = {key: value[:: len(value) // case.batch] for key, value in rows.items()}
    one = {key: value[:1] for key, value in rows.items()}
    if "input_ids" in one:  # The last token ends the text.
        one = {key: value[:, [*range(SHORT_TOKENS - 1), -1]] for key, value in one.items()}
    requests = [scratch / "one.npz", scratch / "batch.npz"]
    for path, request in zip(requests, (one, batch), strict=True):
        np.savez(path, **request)
    return Inputs(samples, requests, held_out)


def tune(stock, output, inputs, budget, seconds):
    """Give the report's account of the search. What `tune` prints goes to the standard error."""
    report = output.with_suffix(".json")
    options = ["-o", output, "--target", "host", "--seconds", f"{seconds:.0f}", "--report", report]
    for request in inputs.requests:
        for key, value in np.load(request).items():
            options += ["--shape", f"{key}={','.join(map(str, value.shape))}"]
    if budget:
        options += [*budget, *(f"--sample={sample}" for sample in inputs.samples)]
    command = [sys.executable, "-m", "graphwright", "tune", stock, *options]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return json.loads(report.read_text())["tuning"]


@contextlib.contextmanager
def started(paths):
    """A new process for each contender, once all have imported their runtimes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, path in paths.items():
            python = python_of("onnx") if name in PEERS else sys.executable
            runtime = {**PEERS, LITE: "litert"}.get(name, "tensorflow")
            command = [python, "-m", "benchmarks.contender", runtime, path]
            processes[name] = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        for process in processes.values():
            process.stdout.readline()
        yield processes


def ask(process, request, output=None):
    """The seconds that it took, and the bytes that the process then holds above idle."""
    time.sleep(0.1)  # The threads of the runtime before it spin for a while.
    print(json.dumps([str(request), output and str(output)]), file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise subprocess.CalledProcessError(process.wait(), process.args)
    return json.loads(line)


def first_calls(processes, request):
    """By contender, the seconds that a first call on this request takes, and its output."""
    seconds, outputs, file = {}, {}, request.with_suffix(".npy")
    for name, process in processes.items():
        seconds[name], _ = ask(process, request, file)
        outputs[name] = np.load(file).astype(np.float64)
    return seconds, outputs


def time_request(processes, request, outputs):
    seconds, memory = {name: [] for name in processes}, {}
    while len(done := seconds[STOCK]) < MIN_TURNS or (
        len(done) < MAX_TURNS and sum(done) < RACE_SECONDS
    ):
        for name, process in processes.items():
            turn, memory[name] = ask(process, request)
            seconds[name].append(turn)
    scale = np.linalg.norm(outputs[STOCK])
    errors = {name: np.linalg.norm(y - outputs[STOCK]) / scale for name, y in outputs.items()}
    shape = next(iter(np.load(request).values())).shape
    return Row("x".join(map(str, shape if len(shape) == 2 else shape[:1])), seconds, errors, memory)


def race(paths, inputs, *, has_choices):
    rows, starts, agreement = [], {}, {}
    with started(paths) as processes:
        for request in inputs.requests:
            seconds, outputs = first_calls(processes, request)
            starts = starts or seconds
            rows.append(time_request(processes, request, outputs))
        if has_choices:
            choices = {
                k: y.argmax(1) for k, y in first_calls(processes, inputs.held_out)[1].items()
            }
            agreement = {name: np.mean(found == choices[STOCK]) for name, found in choices.items()}
    return Race(rows, starts, agreement)


def compare(case, budgets, seconds):
    """Tune the model, say what won, and race the results."""
    stock = models.export(case.source)
    paths = {STOCK: stock, **dict.fromkeys(PEERS, models.onnx_file(stock))}
    with tempfile.TemporaryDirectory() as scratch:
        inputs = write_inputs(case, stock, Path(scratch))
        for number, (name, budget) in enumerate(budgets.items()):
            if name == AGREEING and not case.is_convolutional:
                continue
            paths[name] = Path(scratch, f"tuned_{number}")
            tuning = tune(stock, paths[name], inputs, budget, seconds)
            flags = " ".join([*budget, f"--seconds {seconds:.0f}"])
            won = f"took {tuning['seconds']:.0f} s, and chose {tuning['winner']}"
            print(f"- {name}: `tune --target host {flags}` {won}. {tuning['reason']}", flush=True)
        return race(paths, inputs, has_choices=case.is_convolutional)


def show_speeds(races):
    names = [*PEERS, *BUDGETS]
    show_header("Times quicker (RMS error)", "Stock, ms", *names, "Exact winner", "Within 2%")
    for title, (rows, _, agreement) in races.items():
        for row in rows:
            cells = {name: f"{row.gain(name):.2f} ({e:.2%})" for name, e in row.errors.items()}
            show_row(
                *(f"{title}, {row.shape}", spread(row.seconds[STOCK])),
                *(cells.get(name, "") for name in names),
                row.quickest(STOCK, ONNX, VINO, EXACT),
                row.quickest(STOCK, *PEERS, EXACT, CLOSE),
            )
        if agreement:
            shares = (f"{agreement[name]:.0%}" if name in agreement else "" for name in names)
            show_row(f"{title}, same top choice", "", *shares, "", "")


def show_costs(races):
    """Memory is given after the calls on one row, and then after those on the batch."""
    names = [*PEERS, *BUDGETS]
    show_header("First result, times sooner; memory for one row and the batch", STOCK, *names)
    for title, (rows, starts, _) in races.items():
        cells = {
            name: f"{starts[STOCK] / seconds:.1f}; "
            + ", ".join(f"{row.memory[name] / row.memory[STOCK]:.0%}" for row in rows)
            for name, seconds in starts.items()
        }
        sizes = ", ".join(f"{row.memory[STOCK] / 2**20:,.0f}" for row in rows)
        stock = f"{starts[STOCK]:.2f} s; {sizes} MiB"
        show_row(title, stock, *(cells.get(name, "") for name in names))


def show_means(races):
    """The ranking model is left out, since its gain would hide the others'."""
    races = {title: found for title, found in races.items() if title != "ranking"}
    rows = [row for found in races.values() for row in found.rows]
    lossy = [row for row in rows if CLOSE in row.errors]
    kept = [t for t, found in races.items() if found.agreement.get(AGREEING, 0) >= MIN_AGREEMENT]
    ratios = {
        "Exact, against stock": [row.gain(EXACT) for row in rows],
        "Exact, against ONNX Runtime": [row.gain(EXACT) / row.gain(ONNX) for row in rows],
        "Exact, against OpenVINO in float32": [row.gain(EXACT) / row.gain(VINO) for row in rows],
        "Within 2%, against the quickest peer that is also within 2%": [
            row.gain(row.ours_within_budget()) / row.gain(row.quickest(*PEERS)) for row in lossy
        ],
        "Within 2%, against stock": [row.gain(row.ours_within_budget()) for row in lossy],
        f"With the top choice kept, against stock: {', '.join(kept)}": [
            row.gain(AGREEING) for title in kept for row in races[title].rows
        ],
    }
    show_header(f"Geometric mean of {', '.join(races) or 'no model'}", "Times quicker")
    for title, found in ratios.items():
        if found:
            show_row(title, statistics.geometric_mean(found))
    if over := sum(row.ours_within_budget() == EXACT for row in lossy):
        print(f"\nOurs is past 2% in {over} of those rows, where the exact result counts instead.")


def show_machine():
    text = Path("/proc/cpuinfo").read_text()
    has = [name for name in INSTRUCTIONS if name in text.split()]
    print(
        f"{re.search(r'model name.*: (.*)', text)[1]}, {THREADS} threads, target "
        f"{Target.parse('host')}. Of {', '.join(INSTRUCTIONS)}, it has {', '.join(has) or 'none'}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"among {', '.join(CASES)}; by default all")
    parser.add_argument("--exact", action="store_true", help="leave out the lossy results")
    parser.add_argument("--seconds", type=float, default=TUNE_SECONDS, help="for each tune")
    asked = parser.parse_args()
    if unknown := set(asked.models) - CASES.keys():
        parser.error(f"there is no model {min(unknown)}")
    titles, races = dict.fromkeys(asked.models or CASES), {}
    show_machine()
    for title in titles:
        print(f"\n## {title}\n", flush=True)
        try:
            found = compare(CASES[title], {EXACT: []} if asked.exact else BUDGETS, asked.seconds)
        except subprocess.CalledProcessError as error:
            print(f"It is left out. {error}", flush=True)
            continue
        races[title] = found
        show_speeds({title: found})
        show_costs({title: found})
    print("\n## All models")
    for show in (show_speeds, show_costs, show_means):
        show(races)
    sys.exit(len(races) < len(titles))


if __name__ == "__main__":
    main()
