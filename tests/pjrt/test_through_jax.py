"""Unmodified JAX programs, through each way of attaching shardpass. The checks themselves are in the children."""

import json
import socket

import jax
import numpy as np
import pytest

DIALECTS = ["shardy", "gspmd"] if tuple(jax.__version_info__) < (0, 12) else ["shardy"]


def assert_all_pass(outcomes):
    assert outcomes
    failures = [f"{name}: {outcome}" for name, outcome in outcomes.items() if outcome not in (None, "skip")]
    assert not failures, "\n".join(failures)


@pytest.fixture
def foreign_environment(cpu_plugin, tmp_path):
    return {"FOREIGN_INNER": str(cpu_plugin), "FOREIGN_LOG": str(tmp_path / "program")}


def test_plugin_and_examples(children, cpu_plugin, tmp_path):
    write_checkpoints(tmp_path)
    control = children.run("child.py", "bare", cpu_plugin, tmp_path)
    outcomes = children.run("child.py", "plugin", cpu_plugin, tmp_path)
    assert "spmd-partitioning" in control["xla_passes"]
    assert outcomes.pop("xla_passes") == []
    # The control has filled the cache, and its entry is not served.
    assert control["cache_hits"] == outcomes.pop("cache_hits") == 1
    assert_all_pass(outcomes)


def test_back_end_that_is_not_xla(children, foreign_backend, foreign_environment, tmp_path):
    outcomes = children.run("child.py", "foreign", foreign_backend, tmp_path, **foreign_environment)
    assert outcomes.pop("cache_hits") == 1
    assert_all_pass(outcomes)


def test_replica_form_with_both_switches(children, cpu_plugin, tmp_path):
    outcomes = children.run("child.py", "replica", cpu_plugin, tmp_path)
    assert outcomes.pop("cache_hits") == 1
    assert_all_pass(outcomes)


def test_wrapped_form(children, cpu_plugin, tmp_path):
    assert_all_pass(children.run("child.py", "wrapped", cpu_plugin, tmp_path))


@pytest.mark.parametrize("form", ["partition", "wrapped"])
def test_back_end_that_takes_hlo(children, cpu_plugin, tmp_path, form):
    assert_all_pass(children.run("child.py", "hlo", cpu_plugin, tmp_path, form))


def test_c_plugin(children, foreign_backend, foreign_environment, tmp_path):
    assert_all_pass(children.run("child.py", "c_plugin", foreign_backend, tmp_path, **foreign_environment))


def test_context_manager(children, tmp_path):
    outcomes = children.run("child.py", "context", tmp_path, JAX_PLATFORMS="cpu")
    assert outcomes.pop("cache_hits") == [1, 1]
    assert_all_pass(outcomes)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("way", ["plain", "partitioning", "register"])
def test_custom_partitioning(children, cpu_plugin, tmp_path, way, dialect):
    """Plain JAX is the control: the values and shardings that the checks pin are its own."""
    outcomes = children.run("partitioner_child.py", way, dialect, cpu_plugin, tmp_path)
    if way != "plain":
        assert outcomes.pop("cache_hits") == [False, True, False, False]
    assert_all_pass(outcomes)


@pytest.mark.parametrize("way", ["partitioning", "register"])
def test_a_target_is_read_once_and_holds_for_each_compilation(children, cpu_plugin, tmp_path, way):
    on_two, on_four = children.run("target_child.py", way, cpu_plugin, tmp_path)
    assert on_two == [6, 4, 2, 0]
    assert "pair.toml:3:14: error: the target's network joins 2 devices, but the program has 4" in on_four


def test_two_hosts(children):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    hosts = [children.start("child.py", "host", port, index, JAX_PLATFORMS="cpu") for index in range(2)]
    try:
        assert [children.finish(host) for host in hosts] == [{"across_hosts": None, "partitioned": 1}] * 2
    finally:
        for host in hosts:
            host.kill()


def test_a_tensor_parallel_llama_on_iree_gives_the_tokens_of_one_device(children, tmp_path):
    write_checkpoints(tmp_path)
    child = children.start("../../examples/iree_llama.py", "a b c", "--model", tmp_path / "llama", "--tokens", 6)
    output, errors = child.communicate(timeout=900)
    assert child.returncode == 0, errors[-4000:]
    assert "shardpass.all_reduce_0" in output and output.endswith("the tokens match\n")


def write_checkpoints(directory):
    """A tiny Llama and a tiny GPT-2, with random weights, and heads that 4 devices cannot share evenly."""
    save_file = pytest.importorskip("safetensors.numpy").save_file
    tokenizers = pytest.importorskip("tokenizers")
    llama = {"embed_tokens": (28, 24), "norm": (24,)}
    gpt2 = {"wte": (26, 24), "wpe": (16, 24), "ln_f": (24,)}
    for index in range(2):
        layer = {"input_layernorm": (24,), "post_attention_layernorm": (24,)}
        layer |= {f"self_attn.{name}_proj": (size, 24) for name, size in zip("qkvo", (24, 12, 12, 24))}
        layer |= {"mlp.gate_proj": (32, 24), "mlp.up_proj": (32, 24), "mlp.down_proj": (24, 32)}
        llama |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
        layer = {"ln_1": (24,), "ln_2": (24,), "attn.c_attn": (24, 72), "attn.c_proj": (24, 24)}
        layer |= {"mlp.c_fc": (24, 32), "mlp.c_proj": (32, 24)}
        gpt2 |= {f"h.{index}.{name}": shape for name, shape in layer.items()}
    shapes = {
        "llama": {f"model.{name}.weight": shape for name, shape in llama.items()},
        "gpt2": {f"{name}.weight": shape for name, shape in gpt2.items()}
        | {f"{name}.bias": shape[-1:] for name, shape in gpt2.items() if name not in ("wte", "wpe")},
    }
    configs = {
        "llama": {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 24}
        | {"max_position_embeddings": 16, "rms_norm_eps": 1e-5},
        "gpt2": {"n_layer": 2, "n_head": 3, "n_embd": 24, "n_positions": 16, "layer_norm_epsilon": 1e-5},
    }
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({chr(97 + i): i for i in range(28)}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    random = np.random.default_rng(0)
    for kind, config in configs.items():
        (folder := directory / kind).mkdir()
        (folder / "config.json").write_text(json.dumps({"model_type": kind, **config}))
        tensors = {name: random.normal(size=shape).astype(np.float16) for name, shape in shapes[kind].items()}
        save_file(tensors, folder / "model.safetensors")
        tokenizer.save(str(folder / "tokenizer.json"))


def test_a_back_end_with_a_fixed_mesh_gives_jax_the_shardings_that_it_asked_for(children, cpu_plugin, tmp_path):
    assert_all_pass(children.run("child.py", "fixed_mesh", cpu_plugin, tmp_path))
