"""What the decoder needs to know about a model, read from its Hugging Face config."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import AutoConfig

from opd_jax.errors import UserError
from opd_jax.models.families import FAMILIES, MULTIMODAL, Family
from opd_jax.models.rope import Rope, read_rope

# Settings that would change the computation, and the one value of each that is implemented.
_FIXED_SETTINGS = {
    "attention_dropout": 0,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "attn_output_gate": True,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
    "quantization_config": None,
    "auto_map": None,
}
ATTENTION_MATRICES = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_MATRICES = ("gate_proj", "up_proj", "down_proj")
RECURRENT_MATRICES = ("in_proj_qkv", "in_proj_z", "out_proj")
# The kinds of layer. The first three are transformers' names.
FULL, SLIDING, LINEAR, UNROTATED = "full_attention", "sliding_attention", "linear_attention", "attention_without_rope"


class Experts(NamedTuple):
    total: int
    active: int
    renormalise: bool
    shared_width: int = 0  # of a gated expert that every token passes through


class Recurrence(NamedTuple):
    """The sizes of a gated DeltaNet layer."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class Architecture:
    family: Family
    block: tuple[str, ...]  # the kinds of the layers that repeat
    repeats: int
    width: int
    mlp_width: int  # of one expert, if there are experts
    heads: int
    kv_heads: int
    head_dim: int
    vocab_rows: int
    context: int
    norm_epsilon: float
    rope: Rope
    window: int  # tokens that a query sees in a sliding layer, itself included
    window_rope: Rope
    query_scale: float  # besides the usual 1 / sqrt(head_dim)
    tied_head: bool
    biased: frozenset[str]
    experts: Experts | None
    recurrence: Recurrence | None

    def layers(self, kind: str) -> int:
        return self.repeats * self.block.count(kind)

    @property
    def attention_layers(self) -> int:
        return self.repeats * len(self.block) - self.layers(LINEAR)

    @property
    def matrices(self) -> frozenset[str]:
        """Those that LoRA adapts."""
        return frozenset(ATTENTION_MATRICES + MLP_MATRICES + (RECURRENT_MATRICES if self.recurrence else ()))


@dataclass(frozen=True)
class Lora:
    """Each matrix W named in `targets` acts as W + alpha / rank * B @ A."""

    rank: int
    alpha: float
    targets: frozenset[str]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def fp8_block(config: Mapping[str, Any]) -> tuple[int, ...]:
    """From a config.json: the rows and columns that share a scale, if its weights are FP8 in blocks."""
    quantisation = config.get("quantization_config") or config.get("text_config", {}).get("quantization_config") or {}
    is_fp8 = quantisation.get("quant_method") == "fp8" and quantisation.get("fmt", "e4m3") == "e4m3"
    return tuple(quantisation.get("weight_block_size") or ()) if is_fp8 else ()


def rope_parameters(config: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """Some families have them for each kind of layer."""
    return dict(config["rope_parameters"].get(kind, config["rope_parameters"]))


def normalise_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config.json of any transformers version, with that family's defaults filled in."""
    if config.get("model_type") in MULTIMODAL:
        shared = ("tie_word_embeddings", "quantization_config", "eos_token_id")
        outer = {key: config[key] for key in shared if config.get(key) is not None}
        text = {"model_type": f"{config['model_type']}_text", "architectures": None}
        config = config.get("text_config", {}) | outer | text
    if fp8_block(config):  # it is widened on loading
        config = {key: value for key, value in config.items() if key != "quantization_config"}
    family = config.get("model_type")
    if family not in FAMILIES:
        raise UserError(f"model_type {family!r} is not implemented. Supported: {', '.join(FAMILIES)}.")
    try:
        normalised = AutoConfig.for_model(**deepcopy(dict(config))).to_diff_dict()
    except Exception as error:  # transformers' validators share no base class
        raise UserError(f"config.json is not valid: {error}") from error
    return normalised | {"eos_token_id": config.get("eos_token_id")}  # a default would be a guess


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    """From a normalised config. A setting that is not implemented is refused by name."""
    family = FAMILIES[config["model_type"]]
    activation = "hidden_activation" if "hidden_activation" in config else "hidden_act"
    for name, value in {**_FIXED_SETTINGS, "architectures": [family.causal_lm], activation: family.activation}.items():
        if config.get(name) not in (None, value):
            raise UserError(f"the setting {name}={config[name]!r} is not implemented.")
    kinds = _layer_kinds(config, family)
    period = next(size for size in range(1, len(kinds) + 1) if kinds[:size] * (len(kinds) // size) == kinds)

    biased = set(family.always_biased)
    if not biased and config.get("attention_bias"):
        biased.update(ATTENTION_MATRICES)
    if config.get("mlp_bias") and config["model_type"] in ("llama", "smollm3"):
        biased.update(MLP_MATRICES)

    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rope, context = _rope(config, FULL, head_dim, family)
    experts = recurrence = None
    if family.experts:
        experts = Experts(
            total=config.get("num_experts") or config["num_local_experts"],
            active=config["num_experts_per_tok"],
            renormalise=family.always_renormalises or config["norm_topk_prob"],
            shared_width=config.get("shared_expert_intermediate_size", 0) if family.shared_expert else 0,
        )
    if LINEAR in kinds:
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        recurrence = Recurrence(*(config[f"linear_{size}"] for size in sizes))
    return Architecture(
        family=family,
        block=kinds[:period],
        repeats=len(kinds) // period,
        width=config["hidden_size"],
        mlp_width=config["moe_intermediate_size" if experts else "intermediate_size"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_dim=head_dim,
        vocab_rows=config["vocab_size"],
        context=context,
        norm_epsilon=config["rms_norm_eps"],
        rope=rope,
        window=config["sliding_window"] if SLIDING in kinds else 0,
        window_rope=_rope(config, SLIDING, head_dim, family)[0],
        query_scale=(head_dim / config.get("query_pre_attn_scalar", head_dim)) ** 0.5,
        tied_head=config["tie_word_embeddings"],
        biased=frozenset(biased),
        experts=experts,
        recurrence=recurrence,
    )


def _layer_kinds(config: Mapping[str, Any], family: Family) -> tuple[str, ...]:
    usual = SLIDING if family.windows and config.get("sliding_window") else FULL
    kinds = config.get("layer_types") or [usual] * config["num_hidden_layers"]
    if unknown := set(kinds) - {FULL, usual, LINEAR if family.recurrent_layers else FULL}:
        raise UserError(f"layer_types with {unknown.pop()!r} are not implemented.")
    rotated = config.get("no_rope_layers") or [True] * len(kinds)  # despite its name, 1 means rope
    return tuple(kind if has_rope else UNROTATED for kind, has_rope in zip(kinds, rotated, strict=False))


def _rope(config: Mapping[str, Any], kind: str, head_dim: int, family: Family) -> tuple[Rope, int]:
    """For one kind of layer, with the context that it allows."""
    rope, context = rope_parameters(config, kind), config["max_position_embeddings"]
    rotated = int(head_dim * rope.pop("partial_rotary_factor", 1)) if family.partial_rope else head_dim
    if rope["rope_type"] == "yarn":
        original = rope["original_max_position_embeddings"]
        rope["factor"] = rope.get("factor") or context / original
        context = max(context, int(rope["factor"] * original))
    return read_rope(rope, rotated), context
