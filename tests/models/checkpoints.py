"""Tiny random checkpoints as transformers saves them, and their logits in plain NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY, WIDTH, INNER, LAYERS, HEADS, KV_HEADS, SIZE, CONTEXT = 257, 64, 96, 2, 4, 2, 16, 96
END = 256
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": END, "eos_token_id": END}
CONFIGS = {
    "gpt2": {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS, "n_inner": INNER, "n_positions": CONTEXT},
    "llama": {
        "num_hidden_layers": LAYERS,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
    },
}


def byte_tokenizer():
    """A token for each byte."""
    tokenizer = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def random_weights(family):
    random, weights = np.random.default_rng(0), {}

    def add(name, *shape):
        weight = random.normal(size=shape) / 8 + (len(shape) == 1)
        weights[f"{name}.weight"] = weight.astype(np.float32)
        if family == "gpt2" and name not in ("wte", "wpe"):
            weights[f"{name}.bias"] = (random.normal(size=shape[-1]) / 8).astype(np.float32)

    if family == "gpt2":
        outside = {"wte": (VOCABULARY, WIDTH), "wpe": (CONTEXT, WIDTH), "ln_f": (WIDTH,)}
        inside = {"ln_1": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
        inside |= {"ln_2": (WIDTH,), "mlp.c_fc": (WIDTH, INNER), "mlp.c_proj": (INNER, WIDTH)}
    else:
        outside = {"model.embed_tokens": (VOCABULARY, WIDTH), "lm_head": (VOCABULARY, WIDTH), "model.norm": (WIDTH,)}
        heads = {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS, "o": HEADS}
        inside = {f"self_attn.{part}_proj": (count * SIZE, WIDTH) for part, count in heads.items()}
        inside |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
        inside |= {"mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH), "mlp.down_proj": (WIDTH, INNER)}
    layers = "h" if family == "gpt2" else "model.layers"
    for name, shape in (outside | {f"{layers}.{n}.{k}": v for n in range(LAYERS) for k, v in inside.items()}).items():
        add(name, *shape)
    return weights


def save(folder, family, weights=None, **changes):
    folder.mkdir(exist_ok=True)
    config = {"model_type": family, **COMMON, **CONFIGS[family], **changes}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(weights or random_weights(family), folder / "model.safetensors")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def _attention(q, k, v):
    """On [tokens, heads, size]."""
    scores = np.einsum("qhs,khs->hqk", q, k) / np.sqrt(SIZE)
    shares = np.tril(np.exp(scores))
    return np.einsum("hqk,khs->qhs", shares / shares.sum(-1, keepdims=True), v).reshape(len(q), -1)


def _gpt2(w, tokens):
    def norm(x, name):
        normed = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return normed * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for h in (f"h.{layer}" for layer in range(LAYERS)):
        qkv = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").reshape(-1, 3, HEADS, SIZE)
        x = x + linear(_attention(*qkv.swapaxes(0, 1)), f"{h}.attn.c_proj")
        u = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        x = x + linear(u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))), f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def _llama(w, tokens):
    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}_proj.weight"].T

    def rotated(x):
        angles = np.arange(len(x))[:, None, None] / 500.0 ** (np.arange(0, SIZE, 2) / SIZE)
        z = (x[..., : SIZE // 2] + 1j * x[..., SIZE // 2 :]) * np.exp(1j * angles)
        return np.concatenate([z.real, z.imag], -1)

    x = w["model.embed_tokens.weight"][tokens]
    for h in (f"model.layers.{layer}" for layer in range(LAYERS)):
        y = norm(x, f"{h}.input_layernorm")
        q, k, v = (linear(y, f"{h}.self_attn.{part}").reshape(len(x), -1, SIZE) for part in "qkv")
        k, v = (np.repeat(each, HEADS // KV_HEADS, 1) for each in (rotated(k), v))
        x = x + linear(_attention(rotated(q), k, v), f"{h}.self_attn.o")
        y = norm(x, f"{h}.post_attention_layernorm")
        gate = linear(y, f"{h}.mlp.gate")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(y, f"{h}.mlp.up"), f"{h}.mlp.down")
    return norm(x, "model.norm") @ w.get("lm_head.weight", w["model.embed_tokens.weight"]).T


def reference_logits(family, tokens, weights=None):
    """Less their mean, which softmax ignores."""
    wide = {name: weight.astype(np.float64) for name, weight in (weights or random_weights(family)).items()}
    logits = {"gpt2": _gpt2, "llama": _llama}[family](wide, list(tokens))
    return logits - logits.mean(-1, keepdims=True)
