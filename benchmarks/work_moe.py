"""The MoE layer, forward and backward, as each contender's process runs it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from praxis import base_layer, pax_fiddle

from benchmarks import weights
from benchmarks.child import Work, compiled_for
from benchmarks.shape import Shape
from benchmarks.stock_model import stock_moe
from brainformer_pax.layers.base import as_pax_casts
from brainformer_pax.layers.stack import Residual, total_aux_loss
from brainformer_pax.layers.sublayer import Context

_COMPARED_TOKENS = 256


def prepare(contender: str, cases: Mapping[str, Shape]) -> dict[str, Work]:
    """The cases differ only in their groups and gating, and so share their weights."""
    works, params = {}, None
    for name, shape in cases.items():
        # Small, so that the residual connection does not hide the experts from the comparison.
        drawn = np.random.default_rng(1).normal(0, 0.01, (shape.batch, shape.length, shape.width))
        x = jnp.asarray(drawn, jnp.bfloat16)
        layer = pax_fiddle.Config(Residual, name="moe", model=shape.spec, spec=shape.moe)
        layer = layer.set(fprop_dtype=jnp.bfloat16).Instantiate()
        hparams = dict(layer.abstract_init_with_metadata(x, method=_call_ours))
        trained = hparams.pop("params")
        if params is None:
            params = as_pax_casts(weights.random_variables(trained), trained, jnp.bfloat16)
            if contender != "ours":
                params = weights.cast(weights.as_praxis_moe(params), jnp.bfloat16)
            params = jax.device_put(params)
        if contender == "ours":
            apply = functools.partial(layer.apply, method=_call_ours)
            state = weights.random_variables(hparams)
        else:
            apply, state = stock_moe(shape).Instantiate().apply, {}
        step = compiled_for(contender, functools.partial(_both_passes, apply), params, x, state)
        works[name] = Work(step, _digest)
    return works


def _call_ours(layer: Residual, x: jax.Array) -> jax.Array:
    ones = jnp.ones(x.shape[:2], jnp.int32)
    return layer(x, Context(ones, ones, ones, causal=False))


def _both_passes(apply: Callable[..., Any], params: Any, x: jax.Array, state: Any) -> Any:
    def loss(params: Any, x: jax.Array) -> tuple[jax.Array, Any]:
        mutable = [base_layer.AUX_LOSS, base_layer.NON_TRAINABLE]
        with base_layer.JaxContext.new_context():
            y, changed = apply({**state, "params": params}, x, mutable=mutable)
        return jnp.square(y.astype(jnp.float32)).sum() + total_aux_loss(changed), (y, changed)

    return jax.grad(loss, (0, 1), has_aux=True)(params, x)


def _digest(result: Any) -> np.ndarray:
    """A group's first outputs, and the gradients of their inputs."""
    (_, gradient), (y, _) = result
    return np.stack([np.asarray(a, np.float32)[0, :_COMPARED_TOKENS] for a in (y, gradient)])
