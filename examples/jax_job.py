"""A JAX job whose compiles go through Graphwright.

python examples/jax_job.py                    rewrites on this machine
python examples/jax_job.py 127.0.0.1:50051    uses a running `graphwright serve`
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import graphwright


@jax.jit
def step(weights, x):
    def loss(weights):
        return jnp.mean(jnp.square(jnp.tanh(x @ weights) - x))

    value, gradient = jax.value_and_grad(loss)(weights)
    return weights - 20 * gradient, value


def main() -> None:
    x = np.random.default_rng(0).uniform(-0.5, 0.5, (1024, 256)).astype(np.float32)
    weights = np.zeros((256, 256), np.float32)
    with graphwright.rewrite_jax_compiles(*sys.argv[1:]) as hook:
        for number in range(5):
            weights, loss = step(weights, x)
            print(f"step {number}: loss {float(loss):.5f}")
    for report in hook.reports:
        print(report.pipeline, *report.passes[0].notes, report.verification.reason, sep="\n  ")


if __name__ == "__main__":
    main()
