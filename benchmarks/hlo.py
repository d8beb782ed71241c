"""What partitions do to the speed of a heavy loop fusion, and how the time to rewrite grows."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np

import graphwright
from benchmarks.timing import interleaved, show_speedups
from tests.support.hlo_programs import from_text

ASSIGNER_OFF = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
SIZES = (1_000, 10_000, 100_000)


def heavy(x):
    for _ in range(12):
        x = jnp.tanh(x) * jnp.exp(-x * x) + 0.5
    return x


def partition_speed() -> None:
    x = jax.device_put(np.random.default_rng(0).normal(size=(1024, 1024)).astype(np.float32))

    def compile_anew(options):
        return jax.jit(lambda x: heavy(x)).lower(x).compile(options)

    programs = {"XLA, its assigner off": compile_anew(ASSIGNER_OFF)}
    with graphwright.rewrite_jax_compiles(verify="require", on_error="raise"):
        programs["Graphwright, XLA's assigner off"] = compile_anew(ASSIGNER_OFF)
    programs["Stock XLA"] = compile_anew({})
    runs = {name: lambda run=run: run(x).block_until_ready() for name, run in programs.items()}
    print("A heavy loop fusion")
    show_speedups(interleaved(runs, rounds=100))


def layered_module(size: int) -> bytes:
    """Heavy instructions, short chains and fan-out, in turns."""
    lines = ["v0 = f32[64,256] parameter(0)"]
    for i in range(1, size // 5 + 1):
        lines += [
            f"a{i} = f32[1,1] slice(v{i - 1}), slice={{[0:1],[0:1]}}",
            f"b{i} = f32[] reshape(a{i})",
            f"e{i} = f32[64,256] broadcast(b{i}), dimensions={{}}",
            f"d{i} = f32[64,256] tanh(v{i - 1})",
            f"v{i} = f32[64,256] add(e{i}, d{i})",
        ]
    return from_text("ENTRY main {\n" + "\n".join(lines) + "\n}").SerializeToString()


def growth() -> None:
    modules = {size: layered_module(size) for size in SIZES}
    runs = {size: lambda m=m: graphwright.rewrite(m, verify="off") for size, m in modules.items()}
    print("Time to rewrite")
    previous = None
    for size, times in interleaved(runs, rounds=3).items():
        seconds = statistics.median(times)
        ratio = f"x{seconds / previous:.1f}" if previous else ""
        print(f"  {size:>7,} instructions {seconds:7.2f} s  {ratio}")
        previous = seconds


if __name__ == "__main__":
    partition_speed()
    growth()
