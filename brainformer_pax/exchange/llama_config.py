"""A Llama model's config.json as a description of ours. No field is passed over unread."""

import json
from typing import Any, NamedTuple

from brainformer_pax.blocks.spec import Attention, Block, Dense, ModelSpec
from brainformer_pax.errors import BrainformerError
from brainformer_pax.validation import check_type

_ACTIVATIONS = {
    "silu": "gated_silu",
    "swish": "gated_silu",
    "relu": "gated_relu",
    "gelu_new": "gated_gelu",
    "gelu_pytorch_tanh": "gated_gelu",
}
# Fields that can change the computation, with the values at which they do not.
_ONLY: dict[str, tuple[Any, ...]] = {
    "model_type": ("llama",),
    "architectures": (["LlamaForCausalLM"], ["LLaMAForCausalLM"]),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "sliding_window": (),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
}
# Provenance, and how another library should start, store or run the same function.
_WITHOUT_EFFECT = {
    *("_name_or_path", "_attn_implementation_autoset", "_commit_hash", "transformers_version"),
    *("transformers.js_config", "unsloth_fixed", "unsloth_version", "is_llama_config"),
    *("dtype", "torch_dtype", "initializer_range", "pretraining_tp", "use_cache"),
    *("bos_token_id", "pad_token_id", "output_attentions", "output_hidden_states", "return_dict"),
}


class LlamaConfig(NamedTuple):
    spec: ModelSpec
    max_positions: int


def read_llama_config(config: dict[str, Any]) -> LlamaConfig:
    """Fields that are absent or null have the transformers library's defaults, except sizes."""
    unread = {name: value for name, value in config.items() if value is not None}
    if "model_type" not in unread:
        raise BrainformerError("has no model_type.")
    for name, allowed in _ONLY.items():
        if name in unread and (value := unread.pop(name)) not in allowed:
            raise _not_implemented(name, value, *allowed[:1] or [None])

    def take(name: str, hint: type, default: Any = None) -> Any:
        if (value := unread.pop(name, default)) is None:
            raise BrainformerError(f"has no {name}.")
        check_type(name, value, hint)
        if hint in (int, float) and value <= 0:
            raise BrainformerError(f"{name} must be positive, got {value!r}.")
        return value

    base = take("rope_theta", float, 10_000.0)
    for name in ("rope_parameters", "rope_scaling"):
        rope = dict(take(name, dict, {}))
        base = rope.pop("rope_theta", base)
        if rope not in ({}, {"rope_type": "default"}, {"type": "default"}):
            raise _not_implemented(name, config[name], {"rope_type": "default"})
    if (activation := take("hidden_act", str, "silu")) not in _ACTIVATIONS:
        raise _not_implemented("hidden_act", activation, *_ACTIVATIONS)
    width, heads = take("hidden_size", int), take("num_attention_heads", int)
    attention = Attention(
        heads=heads,
        head_width=take("head_dim", int, width // heads),
        kv_heads=take("num_key_value_heads", int, heads),
        positions="rotary",
        rotary_base=base,
    )
    dense = Dense(hidden=take("intermediate_size", int), activation=_ACTIVATIONS[activation])
    spec = ModelSpec(
        Block(width, [attention, dense]),
        take("num_hidden_layers", int),
        take("vocab_size", int),
        tied_embedding=take("tie_word_embeddings", bool, False),
        logit_scale=1.0,
        norm_epsilon=take("rms_norm_eps", float, 1e-6),
    )
    max_positions = take("max_position_embeddings", int, 2048)
    # `eos_token_id` goes to the tokenizer.
    if unknown := sorted(unread.keys() - _WITHOUT_EFFECT - {"eos_token_id"}):
        raise BrainformerError(
            f"{', '.join(unknown)}: not implemented. If that changes no logit, remove it from a "
            "local copy."
        )
    return LlamaConfig(spec, max_positions)


def _not_implemented(name: str, value: Any, *implemented: Any) -> BrainformerError:
    choices = ", ".join(map(json.dumps, implemented))
    return BrainformerError(f"{name} {json.dumps(value)} is not implemented: only {choices}.")
