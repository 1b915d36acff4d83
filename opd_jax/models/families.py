"""Each family of models, as a description of how it differs from Llama. To add a family, add a line here."""

from typing import Literal, NamedTuple


class Family(NamedTuple):
    causal_lm: str  # transformers' class
    norms: Literal["before", "after", "around"] = "before"  # a layer's attention and MLP
    norm_offset: float = 0.0  # added to the norms' weights
    qk_norm: Literal["", "each head", "all heads"] = ""
    activation: Literal["silu", "gelu_pytorch_tanh"] = "silu"
    scaled_embedding: bool = False  # by the root of the width
    always_biased: tuple[str, ...] = ()
    windows: bool = False  # it may have layers with a sliding window
    recurrent_layers: bool = False  # it may have gated DeltaNet layers
    gated_attention: bool = False  # q_proj also gives a gate for the attention's output
    partial_rope: bool = False  # rope may turn only a part of each head
    experts: bool = False
    shared_expert: bool = False  # which every token passes through
    always_renormalises: bool = False  # the chosen experts' shares, whatever norm_topk_prob says


_QWEN3 = Family("Qwen3ForCausalLM", qk_norm="each head")
_QWEN3_5 = _QWEN3._replace(
    causal_lm="Qwen3_5ForCausalLM", norm_offset=1.0, recurrent_layers=True, gated_attention=True, partial_rope=True
)
FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "smollm3": Family("SmolLM3ForCausalLM"),
    "mistral": Family("MistralForCausalLM", windows=True),
    "olmo3": Family("Olmo3ForCausalLM", norms="after", qk_norm="all heads", windows=True),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        norms="around",
        norm_offset=1.0,
        qk_norm="each head",
        activation="gelu_pytorch_tanh",
        scaled_embedding=True,
        windows=True,
    ),
    "qwen2": Family("Qwen2ForCausalLM", always_biased=("q_proj", "k_proj", "v_proj")),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3._replace(causal_lm="Qwen3MoeForCausalLM", experts=True),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5._replace(
        causal_lm="Qwen3_5MoeForCausalLM", experts=True, shared_expert=True, always_renormalises=True
    ),
}
MULTIMODAL = ("gemma3", "qwen3_5", "qwen3_5_moe")  # of which only the text model is used
