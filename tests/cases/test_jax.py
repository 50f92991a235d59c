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


def test_pinned_array():
    host = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    KEPT.append(jax.device_put(jnp.ones(1024, jnp.float32), host))  # leaks pinned 4096
