import jax
import jax.numpy as jnp
import numpy as np
import pytest

import graphwright
from tests.support.graphs import EQUIVALENT
from tests.support.hlo_programs import JAX
from tests.support.servers import closed_port


def compile_anew(function, *arguments, **options):
    return jax.jit(lambda *args: function(*args), **options).lower(*arguments).compile()


@pytest.mark.parametrize("name", JAX)
def test_a_live_compile_is_rewritten_and_keeps_its_results(name, server):
    function, *arguments = JAX[name]
    expected = compile_anew(function, *arguments)(*arguments)
    with graphwright.rewrite_jax_compiles(server, on_error="raise") as hook:
        compiled = compile_anew(function, *arguments)
    [report] = hook.reports
    assert report.verification.verdict == EQUIVALENT, report.verification.reason
    assert "pp_" in compiled.as_text()
    jax.tree.map(np.testing.assert_array_equal, compiled(*arguments), expected)


def test_it_works_locally_with_donated_buffers_until_it_is_closed():
    def step(x, y):
        return x.at[3].set(y[0]).T.reshape(x.shape), jnp.tanh(x) + y

    x = np.arange(256 * 256, dtype=np.float32).reshape(256, 256)
    expected = step(jnp.array(x), jnp.array(-x))
    with graphwright.rewrite_jax_compiles(verify="require", on_error="raise") as hook:
        compiled = compile_anew(step, x, x, donate_argnums=(0, 1))
    assert "pp_" not in compile_anew(step, x, x).as_text()
    assert len(hook.reports) == 1
    jax.tree.map(np.testing.assert_allclose, compiled(jnp.array(x), jnp.array(-x)), expected)


def test_a_job_outlives_its_server_unless_told_to_fail():
    x = np.zeros(3, np.float32)
    with closed_port() as address:
        with graphwright.rewrite_jax_compiles(address), pytest.warns(match="the original runs"):
            assert list(compile_anew(jnp.cos, x)(x)) == [1, 1, 1]
        failing = graphwright.rewrite_jax_compiles(address, on_error="raise")
        with failing, pytest.raises(Exception, match="No answer from a Graphwright server"):
            compile_anew(jnp.sin, x)
