"""Finds the logical axis rules of a flax model for 32 H100s, and applies them as flax does. It needs no accelerator."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import shardpass

BATCH, LENGTH, WIDTH, HIDDEN, LAYERS, VOCABULARY = 64, 2048, 8192, 28672, 4, 128256


def dense(features: int, *names: str) -> nn.Dense:
    initial = nn.with_logical_partitioning(nn.initializers.lecun_normal(), names)
    return nn.Dense(features, use_bias=False, dtype=jnp.bfloat16, kernel_init=initial)


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        initial = nn.with_logical_partitioning(nn.initializers.normal(), ("vocab", "embed"))
        x = nn.Embed(VOCABULARY, WIDTH, dtype=jnp.bfloat16, embedding_init=initial)(tokens)
        for _ in range(LAYERS):
            x = x + dense(WIDTH, "mlp", "embed")(nn.gelu(dense(HIDDEN, "embed", "mlp")(x)))
        return dense(VOCABULARY, "embed", "vocab")(x)


def step(params, tokens):
    def loss(params):
        chances = jax.nn.log_softmax(Model().apply(params, tokens).astype(jnp.float32))
        return -jnp.take_along_axis(chances, jnp.roll(tokens, -1, axis=1)[..., None], axis=-1).mean()

    return jax.tree.map(lambda weight, gradient: weight - 1e-3 * gradient, params, jax.grad(loss)(params))


def main() -> None:
    tokens = jax.ShapeDtypeStruct((BATCH, LENGTH), jnp.int32)
    boxed = jax.eval_shape(Model().init, jax.random.key(0), tokens)
    params, names = nn.unbox(boxed), (nn.get_partition_spec(boxed), jax.P("batch", "length"))

    plan = shardpass.plan(step, params, tokens, devices=32, target="h100", donate_argnums=0)
    found = plan.axis_rules(*names)
    print(f"mesh = {found.axes}\nlogical_axis_rules = {found.rules}")

    shardings = nn.logical_to_mesh_sharding(names, found.mesh, found.rules)
    jitted = jax.jit(step, in_shardings=shardings, out_shardings=shardings[0], donate_argnums=0)
    applied = shardpass.analyze(jitted, params, tokens, target="h100").estimate
    print(f"a simulated step takes {found.estimate.seconds:.3f} s; as flax applies the rules, {applied.seconds:.3f} s")
    print(f"with the whole plan, {plan.whole.estimate.seconds:.3f} s")


if __name__ == "__main__":
    main()
