"""A JAX loop with evaluation and checkpoints. With the argument `keep`, it leaks."""

import sys

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def update(weights, batch):
    gradient = jax.grad(lambda weights: jnp.square(batch @ weights).mean())(weights)
    return weights - 0.01 * gradient, batch @ weights


weights, batch, activations = jnp.ones((64, 1024)), jnp.ones((16, 64)), []
for step in range(1, 301):
    weights, hidden = update(weights, batch)  # origin
    if sys.argv[1] == "keep":
        activations.append(hidden)
    if step % 25 == 0:
        print(float(jnp.square(batch @ weights).mean()))
        np.save("weights.npy", weights)
