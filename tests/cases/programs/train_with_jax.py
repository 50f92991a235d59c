"""A JAX loop with evaluation and checkpoints. With the argument `keep`, it leaks."""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def update(weights, batch):
    gradient = jax.grad(lambda weights: jnp.square(batch @ weights).mean())(weights)
    return weights - 0.01 * gradient, batch @ weights


weights, batch, activations = jnp.ones((64, 1024)), jnp.ones((16, 64)), []
for step in range(1, 2401):
    time.sleep(0.005)  # the loader
    weights, hidden = update(weights, batch)  # origin
    if sys.argv[1] == "keep":
        activations.append(hidden)
    if step % 200 == 0:
        print(float(jnp.square(batch @ weights).mean()))
        np.save("weights.npy", weights)
