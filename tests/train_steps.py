"""Small train steps as a newcomer writes them, with what couples a batch, draws at random or has an effect."""

import jax
import jax.numpy as jnp

BATCH, LENGTH, WIDTH, LAYERS, VOCABULARY = 8, 16, 8, 4, 24


def mlp(x, w, key):
    return x + jnp.tanh(x @ w["up"]) @ w["down"]


def attention(x, w, key):
    q, k = jnp.split(x @ w["up"], 2, -1)
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), jnp.einsum("bsd,btd->bst", q, k), -1e9)
    return x + (jax.nn.softmax(scores) @ (x @ w["up"])) @ w["down"]


def dropout(x, w, key):
    hidden = jax.nn.gelu(x @ w["up"])
    return x + jnp.where(jax.random.bernoulli(key, 0.7, hidden.shape), hidden, 0) @ w["down"]


def batch_norm(x, w, key):
    hidden = x @ w["up"]
    return x + jnp.tanh((hidden - hidden.mean((0, 1))) / (hidden.std((0, 1)) + 1)) @ w["down"]


def folded(x, w, key):
    rows = x.reshape(-1, x.shape[-1]) + jnp.arange(x.size // x.shape[-1])[:, None] / 100
    return x + (jnp.sin(rows @ w["up"]) @ w["down"]).reshape(x.shape)


def branching(x, w, key):
    return jax.lax.cond(w["up"][0, 0] > 0, lambda: mlp(x, w, key), lambda: x * jnp.cos(x))


LAYER_KINDS = {each.__name__: each for each in (mlp, attention, dropout, batch_norm, folded, branching)}


def train_step(layer, stacking="scan", batch=BATCH, length=LENGTH):
    """The step, which donates its first two arguments, and their abstract values. The loss is a weighted mean."""

    def loss(params, tokens, weights):
        x, keys = params["embed"][tokens], jax.random.split(jax.random.key(0), LAYERS)
        own = jax.checkpoint(layer) if stacking == "checkpointed" else layer
        if stacking == "unrolled":
            for number in range(LAYERS):
                x = layer(x, jax.tree.map(lambda w: w[number], params["layers"]), keys[number])  # noqa: B023
        else:
            trip = lambda x, each: (own(x, *each), None)  # noqa: E731
            x = jax.lax.scan(trip, x, (params["layers"], keys), reverse=stacking == "reversed")[0]
        chances = jnp.take_along_axis(jax.nn.log_softmax(x @ params["embed"].T), tokens[..., None], -1)[..., 0]
        return -(chances * weights**2).sum() / (1 + (weights**2).sum()), chances.mean(1)

    def step(params, moments, tokens, weights):
        (value, by_example), slopes = jax.value_and_grad(loss, has_aux=True)(params, tokens, weights)
        moments = jax.tree.map(lambda m, g: 0.9 * m + g, moments, slopes)
        return jax.tree.map(lambda p, m: p - 0.1 * m, params, moments), moments, value, by_example

    def array(*shape, dtype="float32"):
        return jax.ShapeDtypeStruct(shape, dtype)

    layers = {"up": array(LAYERS, WIDTH, 4 * WIDTH), "down": array(LAYERS, 4 * WIDTH, WIDTH)}
    params = {"embed": array(VOCABULARY, WIDTH), "layers": layers}
    return step, (params, params, array(batch, length, dtype="int32"), array(batch, length))


def lowered_step(*given, **sizes):
    step, arguments = train_step(*given, **sizes)
    return jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).as_text(debug_info=True)
