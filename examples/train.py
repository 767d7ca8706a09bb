"""A training loop, data- and tensor-parallel on a 2 x 2 mesh, whose losses are those of one device."""

import functools

import cpu_plugin
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

STEPS, BATCH, FEATURES, HIDDEN, CLASSES = 30, 64, 32, 128, 10
SPECS = {"up": P(None, "model"), "bias": P("model"), "down": P("model", None)}


def loss(weights, x, labels):
    logits = jax.nn.gelu(x @ weights["up"] + weights["bias"]) @ weights["down"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


@functools.partial(jax.jit, donate_argnums=0)
def step(weights, x, labels):
    value, gradients = jax.value_and_grad(loss)(weights, x, labels)
    return jax.tree.map(lambda weight, gradient: weight - 0.5 * gradient, weights, gradients), value


def train(place) -> list[float]:
    """`place` gives the sharding for a PartitionSpec."""
    random = np.random.default_rng(0)
    teacher = random.normal(size=(FEATURES, CLASSES))
    shapes = {"up": (FEATURES, HIDDEN), "bias": (HIDDEN,), "down": (HIDDEN, CLASSES)}
    weights = {
        name: jax.device_put(random.normal(0, 0.1, shape).astype(np.float32), place(SPECS[name]))
        for name, shape in shapes.items()
    }
    losses = []
    for _ in range(STEPS):
        x = random.normal(size=(BATCH, FEATURES)).astype(np.float32)
        weights, value = step(weights, *jax.device_put((x, (x @ teacher).argmax(axis=1)), place(P("data"))))
        losses.append(float(value))
    return losses


def main() -> None:
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    sharded = train(lambda spec: NamedSharding(mesh, spec))
    single = train(lambda spec: SingleDeviceSharding(jax.devices()[0]))
    print("step  4 devices   1 device")
    for index in [*range(0, STEPS, 5), STEPS - 1]:
        print(f"{index:4}  {sharded[index]:9.6f}  {single[index]:9.6f}")
    np.testing.assert_allclose(sharded, single, rtol=1e-4)
    print("the losses match")


if __name__ == "__main__":
    cpu_plugin.register(devices=4)
    main()
