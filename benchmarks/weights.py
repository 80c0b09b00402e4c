"""Seeded weights that both sides can be given, and our names for them in Praxis's."""

import math
from typing import Any

import jax
import numpy as np
from praxis import base_layer

from benchmarks.peer import Peer
from benchmarks.shape import HEAD_WIDTH

Tree = dict[str, Any]

END_OF_TEXT = 1


def random_variables(hparams: Tree) -> Tree:
    """Of the sizes that the model starts with, drawn by NumPy so that nothing is compiled."""
    rng = np.random.default_rng(0)

    def draw(weight: base_layer.WeightHParams) -> np.ndarray:
        if weight.init.method == "constant":
            return np.full(weight.shape, weight.init.scale, np.float32)
        values = rng.random(weight.shape, np.float32)
        values -= 0.5
        values *= weight.init.scale * (2 if weight.init.method == "uniform" else math.sqrt(12))
        return values

    return jax.tree.map(draw, hparams)


def model_params(hparams: Tree) -> Tree:
    """A model whose greedy text wanders and never ends."""
    params = random_variables(hparams)
    params["embedding"][END_OF_TEXT] = 0
    # With a tied table it would repeat one token, whose experts would stay in the CPU's cache.
    params["final_norm"]["scale"][::2] *= -1
    return params


def cast(params: Tree, dtype: Any) -> Tree:
    return jax.tree.map(lambda weight: weight.astype(dtype, order="C"), params)


def as_praxis_moe(ours: Tree) -> Tree:
    body = ours["body"]
    weights = {"gate": body["router"], "wi_0": body["up"], "wo_0": body["down"]}
    gated = {"wi_gate_0": body["gate"]} if "gate" in body else {}
    return {**weights, **gated, "layer_norm": ours["norm"]}


def as_praxis_model(params: Tree, peer: Peer) -> Tree:
    stack = params["stack"]
    blocks = [_as_praxis_block(stack[f"block_{index}"], peer) for index in range(len(stack))]
    if "scan" in peer:
        stacked = jax.tree.map(lambda *parts: np.stack(parts), *blocks)
        transformer = {"repeat": {"sub": _numbered(stacked)}}
    else:
        transformer = _numbered([layer for block in blocks for layer in block])
    table = params["embedding"]
    if "one_hot" in peer:
        softmax = {"embedding": {"w": table}}
    else:
        softmax = {"logits_ffn": {"linear": {"w": table.T / math.sqrt(table.shape[1])}}}
    return {
        "lm": {"transformer": transformer, "final_ln": params["final_norm"], "softmax": softmax}
    }


def _numbered(layers: list[Tree]) -> Tree:
    return {f"x_layers_{index}": layer for index, layer in enumerate(layers)}


def _as_praxis_block(block: Tree, peer: Peer) -> list[Tree]:
    def layer(attention: Tree, feed_forward: Tree) -> Tree:
        body = attention["body"]
        # Praxis's GLaM folds the 1 / sqrt(head width) of the scores into the query's weights.
        query = body["query"] / math.sqrt(HEAD_WIDTH)
        inward = {"query": query, "key": body["key"], "value": body["value"]}
        if "qkv" in peer:
            inward = {"combined_qkv": np.stack(list(inward.values()))}
        projections = {**inward, "post": body["output"]}
        return {
            "layer_norm": attention["norm"],
            "self_attention": {name: {"w": w} for name, w in projections.items()},
            "ff_layer": feed_forward,
        }

    names = {"ffn_layer1_gate": "gate", "ffn_layer1": "up", "ffn_layer2": "down"}
    dense = {k: {"linear": {"w": block["dense_3"]["body"][v]}} for k, v in names.items()}
    return [
        layer(block["attention_0"], as_praxis_moe(block["moe_1"])),
        layer(block["attention_2"], {**dense, "layer_norm": block["dense_3"]["norm"]}),
    ]
