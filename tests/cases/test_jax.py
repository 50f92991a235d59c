import jax
import jax.numpy as jnp

KEPT = []


@jax.jit
def step(values):
    return jnp.tanh(values @ values.T).sum()


def test_jitted():
    assert jax.grad(step)(jnp.ones((64, 64))).shape == (64, 64)


def test_eager():
    assert (jnp.arange(1000) * 2).sum() == 999_000


def test_array():
    scratch = jnp.ones(256, jnp.float32)
    KEPT.append(scratch + 1)  # leaks device 1024
