"""Trains a small model through `plan.jit()`, in a third of the memory that it would take, with one device's losses."""

import jax
import jax.numpy as jnp
import numpy as np

import shardpass

DEVICES, STEPS, BATCH, LENGTH, WIDTH, LAYERS, VOCABULARY = 4, 12, 32, 64, 32, 6, 50


def layer(x, weights):
    q, k, v = jnp.split(x @ weights["qkv"], 3, axis=-1)
    scores = jnp.where(jnp.tri(LENGTH, dtype=bool), jnp.einsum("bsd,btd->bst", q, k) / WIDTH**0.5, -1e9)
    x = x + jax.nn.softmax(scores) @ v
    return x + jax.nn.gelu(x @ weights["up"]) @ weights["down"], None


def loss(params, tokens):
    x, _ = jax.lax.scan(layer, params["embed"][tokens], params["layers"])
    chances = jax.nn.log_softmax(x @ params["embed"].T)
    return -jnp.take_along_axis(chances, (tokens[..., None] + 1) % VOCABULARY, axis=-1).mean()


def step(params, tokens):
    value, gradients = jax.value_and_grad(loss)(params, tokens)
    return jax.tree.map(lambda weight, gradient: weight - 0.5 * gradient, params, gradients), value


def initial():
    random = np.random.default_rng(0)
    shapes = {"qkv": (WIDTH, 3 * WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    layers = {name: random.normal(0, 0.05, (LAYERS, *shape)).astype(np.float32) for name, shape in shapes.items()}
    return {"embed": random.normal(0, 0.3, (VOCABULARY, WIDTH)).astype(np.float32), "layers": layers}


def train(jitted, params, batches) -> list[float]:
    losses = []
    for tokens in batches:
        params, value = jitted(params, tokens)
        losses.append(float(value))
    return losses


def main() -> None:
    batches = np.random.default_rng(1).integers(0, VOCABULARY, (STEPS, BATCH, LENGTH), np.int32)
    options = {"devices": jax.devices(), "target": "h100", "donate_argnums": 0}
    roomy = shardpass.plan(step, initial(), batches[0], recompute=False, **options)
    plan = shardpass.plan(step, initial(), batches[0], memory_budget=roomy.whole.estimate.peak_bytes // 3, **options)
    print(plan)

    planned = train(plan.jit(), jax.device_put(initial(), plan.whole.in_shardings[0]), batches)
    single = train(jax.jit(step), initial(), batches)
    print(f"\nstep  {DEVICES} devices   1 device")
    for index in range(STEPS):
        print(f"{index:4}  {planned[index]:9.6f}  {single[index]:9.6f}")
    np.testing.assert_allclose(planned, single, rtol=1e-4)
    print("the losses match")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICES)
    main()
