"""A Llama or GPT-2 checkpoint as one small JAX decoder. The layers' weights are stacked, and scanned over."""

import json
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from safetensors.numpy import load_file

# Megatron's split: the first matrix of a pair by columns, the second by rows. A layer's weights start with the layer.
SPECS = {
    **dict.fromkeys(("query", "key", "value", "gate", "up"), (None, None, "model")),
    **dict.fromkeys(("out", "down"), (None, "model", None)),
    **dict.fromkeys(("embedding", "unembedding"), ("model", None)),
}


@dataclass(frozen=True)
class Model:
    layers: int
    heads: int
    key_heads: int
    head_size: int
    max_length: int
    epsilon: float
    rope_theta: float | None  # None for GPT-2, which learns its positions

    def empty_cache(self, length: int):
        return (jnp.zeros((self.layers, length, self.key_heads, self.head_size)),) * 2

    def forward(self, weights, tokens, start, cache):
        """The logits of the token after `tokens`, which lie from position `start`, and the new cache."""
        positions = start + jnp.arange(len(tokens))

        def layer(x, inputs):
            weights, cache = inputs
            attended, cache = self._attend(weights, self._norm(weights, "attention_norm", x), positions, cache)
            x += attended
            normed = self._norm(weights, "mlp_norm", x)
            up = _linear(weights, "up", normed)
            hidden = jax.nn.silu(_linear(weights, "gate", normed)) * up if "gate" in weights else jax.nn.gelu(up)
            return x + _linear(weights, "down", hidden), cache

        x = weights["embedding"][tokens]
        if self.rope_theta is None:
            x += weights["positions"][positions]
        x, cache = jax.lax.scan(layer, x, (weights["layers"], cache))
        return weights.get("unembedding", weights["embedding"]) @ self._norm(weights, "final_norm", x[-1]), cache

    def _attend(self, weights, x, positions, cache):
        def heads(name):
            split = _linear(weights, name, x).reshape(len(x), -1, self.head_size)
            return jax.lax.with_sharding_constraint(split, PartitionSpec(None, "model"))

        query, key = self._rotate(heads("query"), positions), self._rotate(heads("key"), positions)
        cache = tuple(
            jax.lax.dynamic_update_slice_in_dim(old, new, positions[0], 0)
            for old, new in zip(cache, (key, heads("value")))
        )
        keys, values = (jnp.repeat(part, self.heads // self.key_heads, axis=1) for part in cache)
        scores = jnp.einsum("qhd,khd->hqk", query, keys) / np.sqrt(self.head_size)
        scores = jnp.where(jnp.arange(len(keys)) <= positions[:, None], scores, -jnp.inf)
        mixed = jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), values)
        return _linear(weights, "out", mixed.reshape(len(x), -1)), cache

    def _rotate(self, x, positions):
        if self.rope_theta is None:
            return x
        angles = positions[:, None, None] / self.rope_theta ** (np.arange(0, self.head_size, 2) / self.head_size)
        (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def _norm(self, weights, name, x):
        if self.rope_theta is None:
            x -= x.mean(axis=-1, keepdims=True)
        scaled = x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + self.epsilon)
        return scaled * weights[name] + weights.get(f"{name}.bias", 0)


def _linear(weights, name, x):
    return x @ weights[name] + weights.get(f"{name}.bias", 0)


def load(folder: Path) -> tuple[Model, dict]:
    """Raises ValueError for a checkpoint that this decoder would compute wrongly."""
    config = json.loads((folder / "config.json").read_text())
    reader = {"llama": _llama, "gpt2": _gpt2}.get(config.get("model_type"))
    if reader is None:
        raise ValueError(f"the model type is {config.get('model_type')!r}, not 'llama' or 'gpt2'")
    tensors = {
        name.removeprefix("model.").removeprefix("transformer."): tensor.astype(np.float32)
        for file in sorted(folder.glob("model*.safetensors"))
        for name, tensor in load_file(file).items()
    }
    try:
        model, weights, layers = reader(config, tensors)
    except KeyError as missing:
        raise ValueError(f"the checkpoint in {folder} has no {missing}") from None
    if "lm_head.weight" in tensors:
        weights["unembedding"] = tensors["lm_head.weight"]
    return model, {**weights, "layers": jax.tree.map(lambda *each: np.stack(each), *layers)}


def _renamed(tensors, prefix, names, transpose=False):
    weights = {}
    for ours, theirs in names.items():
        weight = tensors[f"{prefix}{theirs}.weight"]
        weights[ours] = weight.T if transpose else weight
        if (bias := tensors.get(f"{prefix}{theirs}.bias")) is not None:
            weights[f"{ours}.bias"] = bias
    return weights


def _llama(config, tensors):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise ValueError("this example has no scaled rotary embeddings")
    heads = config["num_attention_heads"]
    model = Model(
        layers=config["num_hidden_layers"],
        heads=heads,
        key_heads=config.get("num_key_value_heads") or heads,
        head_size=config.get("head_dim") or config["hidden_size"] // heads,
        max_length=config["max_position_embeddings"],
        epsilon=config["rms_norm_eps"],
        rope_theta=float(rope.get("rope_theta", config.get("rope_theta", 10000))),
    )
    names = {
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        **{name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "out")},
        **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    }
    layers = [_renamed(tensors, f"layers.{index}.", names, transpose=True) for index in range(model.layers)]
    return model, _renamed(tensors, "", {"embedding": "embed_tokens", "final_norm": "norm"}), layers


def _gpt2(config, tensors):
    heads = config["n_head"]
    model = Model(
        layers=config["n_layer"],
        heads=heads,
        key_heads=heads,
        head_size=config["n_embd"] // heads,
        max_length=config["n_positions"],
        epsilon=config["layer_norm_epsilon"],
        rope_theta=None,
    )
    names = {
        "attention_norm": "ln_1",
        "mlp_norm": "ln_2",
        "fused": "attn.c_attn",
        "out": "attn.c_proj",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    }
    layers = [_renamed(tensors, f"h.{index}.", names) for index in range(model.layers)]
    for layer in layers:
        for suffix in ("", ".bias"):
            parts = np.split(layer.pop(f"fused{suffix}"), 3, axis=-1)
            layer.update({name + suffix: part for name, part in zip(("query", "key", "value"), parts)})
    return model, _renamed(tensors, "", {"embedding": "wte", "positions": "wpe", "final_norm": "ln_f"}), layers
