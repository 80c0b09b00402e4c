"""A shape's model and optimizer in stock Praxis."""

from typing import Any

import jax.numpy as jnp
from praxis import base_layer, optimizers, pax_fiddle
from praxis.layers import checkpoint_policy, embedding_softmax, glam, models

from benchmarks.peer import Peer
from benchmarks.shape import EXPERTS_PER_TOKEN, HEAD_WIDTH, Shape
from brainformer_pax.core.experts import capacity

_POLICY = checkpoint_policy.AutodiffCheckpointType
_SOFTMAX_CHUNK_TOKENS = 1024


def stock_model(shape: Shape, peer: Peer, causal: bool = False) -> pax_fiddle.Config[Any]:
    lm = _glam(shape, peer, causal)
    if "one_hot" not in peer:
        lm.softmax_tpl = _indexed_softmax(shape, peer, lm.softmax_tpl.z_loss_weight)
    repeated = lm.stacked_transformer_tpl
    repeated.checkpoint_policy = (
        _POLICY.SAVE_NOTHING if "remat" in peer else _POLICY.SAVE_EVERYTHING
    )
    if "scan" not in peer:
        lm.stacked_transformer_tpl = repeated.block.set(
            num_layers=shape.layers,
            moe_layers=list(range(0, shape.layers, 2)),
            remat="remat" in peer,
            checkpoint_policy=repeated.checkpoint_policy,
        )
    return pax_fiddle.Config(
        models.LanguageModel, name="model", lm_tpl=lm, fprop_dtype=jnp.bfloat16
    )


def stock_moe(shape: Shape) -> pax_fiddle.Config[Any]:
    """One MoE layer of that model, with its norm and residual connection."""
    layer = _glam(shape, Peer(), causal=False).stacked_transformer_tpl.block.moe_layer_tpl
    return layer.set(name="moe", fprop_dtype=jnp.bfloat16)


def stock_optimizer(ours: pax_fiddle.Config[Any]) -> pax_fiddle.Config[optimizers.ShardedAdafactor]:
    return pax_fiddle.Config(
        optimizers.ShardedAdafactor,
        learning_rate=ours.learning_rate,
        lr_schedule=ours.lr_schedule,
        decay_method="pow",
        decay_pow=ours.decay_pow,
        multiply_by_parameter_scale=True,
        maybe_inf_to_nan=False,
    )


def _glam(shape: Shape, peer: Peer, causal: bool) -> pax_fiddle.Config[Any]:
    """A routing group is a row, and an expert has as many slots in it as ours.

    `causal` is top-2 with a slot for every token. The least capacity of 1 is for decoding, where
    a group is one token: left to itself, Praxis would round that up to 4.
    """
    gating = "top2" if causal else shape.gating
    gating = "dense_top2" if "dense_top2" in peer else gating
    lm = glam.GlamUniTransformerLmHParams(
        vocab_size=shape.vocab,
        model_dim=shape.width,
        ff_dim=shape.hidden,
        attention_num_heads=shape.width // HEAD_WIDTH,
        attention_key_value_dim=HEAD_WIDTH,
        num_transformer_layers=shape.layers,
        moe=True,
        moe_gating_func=gating,
        attention_extra_logit=None,
        num_groups=shape.batch,
        c_dim=1 if causal else capacity(shape.length, EXPERTS_PER_TOKEN, shape.experts),
        capacity_factor=shape.experts if causal else EXPERTS_PER_TOKEN,
        e_dim=shape.experts,
        use_tgt_labels_size_as_loss_denominator=False,
        combine_qkv="qkv" in peer,
    )
    stack = lm.stacked_transformer_tpl.block
    stack.gating_func = gating  # it overwrites its MoE template's
    if shape.positions == "none":
        stack.transformer_layer_params_tpl.tr_atten_tpl.relative_bias_tpl = None
    return lm


def _indexed_softmax(shape: Shape, peer: Peer, z_loss: float) -> pax_fiddle.Config[Any]:
    """Two products with the vocabulary fewer than GLaM's. Its table is GLaM's / sqrt(width)."""
    softmax = pax_fiddle.Config(
        embedding_softmax.SharedEmbeddingSoftmax,
        scale_sqrt_depth=True,
        z_loss_weight=z_loss,
        params_init=base_layer.WeightInit.Gaussian(shape.width**-0.5),
    )
    softmax.feed_forward_tpl.has_bias = False
    if "chunked" in peer:
        columns = min(shape.length, max(1, _SOFTMAX_CHUNK_TOKENS // shape.batch))
        softmax.set(z_loss_weight=0.0, chunk_size=columns)
    return softmax
