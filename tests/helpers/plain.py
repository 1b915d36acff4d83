"""A plain Llama, one unpadded sequence at a time with whole logits: the reference for every fast path."""

import jax
import jax.numpy as jnp

from tests.helpers import tiny


def logits(weights, tokens, heads=4, kv_heads=2):
    def norm(x, scale):
        return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale

    def rotate(x):
        half = x.shape[-1] // 2
        turn = jnp.exp(1j * jnp.arange(len(x))[:, None, None] * 1e4 ** (-jnp.arange(half) / half))
        rotated = (x[..., :half] + 1j * x[..., half:]) * turn
        return jnp.concatenate([rotated.real, rotated.imag], -1)

    x = weights["embed_tokens.weight"][tokens]
    for layer in range(len(weights["block.0.input_layernorm.weight"])):
        w = {name.split(".")[-2]: value[layer] for name, value in weights.items() if name.startswith("block.")}
        h = norm(x, w["input_layernorm"])
        q = rotate((h @ w["q_proj"].T).reshape(len(x), heads, -1))
        k = rotate((h @ w["k_proj"].T).reshape(len(x), kv_heads, -1))
        v = (h @ w["v_proj"].T).reshape(len(x), kv_heads, -1)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(len(x), -1) @ w["o_proj"].T
        h = norm(x, w["post_attention_layernorm"])
        x += (jax.nn.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T
    return norm(x, weights["norm.weight"]) @ weights["embed_tokens.weight"].T


@jax.jit
def _padded_logprobs(weights, tokens, temperature):
    return jax.nn.log_softmax(logits(weights, tokens)[:, : tiny.TOKENS] / temperature)


def logprobs(weights, prompt, completion, temperature=1.0):
    """At each completion token. Causality makes the padding, which only saves compilations, harmless."""
    tokens = [*prompt, *completion]
    padded = jnp.array(tokens + [0] * (-len(tokens) % 384))
    return _padded_logprobs(weights, padded, temperature)[len(prompt) - 1 : len(tokens) - 1]


def merged(logprobs):
    """The bytes, then <|im_start|>, then stopping as the last outcome."""
    stop = jnp.logaddexp(logprobs[:, tiny.END_OF_TEXT], logprobs[:, tiny.TURN_END])
    return jnp.column_stack([logprobs[:, :256], logprobs[:, tiny.TURN_START], stop])
