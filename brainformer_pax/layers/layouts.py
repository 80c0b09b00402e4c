"""A stack's variables rearranged: scanned, unrolled, or a sub-layer at a time."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp

from brainformer_pax.blocks.spec import ModelSpec
from brainformer_pax.layers.stack import sublayer_name

# By collection, and then as the layers nest.
Variables = dict[str, Any]


def in_layout(variables: Variables, repeats: int, scan: bool) -> Variables:
    """A model's variables as a scanned or an unrolled stack holds them, whichever they are in."""

    def convert(collection: dict[str, Any]) -> dict[str, Any]:
        if not (stack := collection.get("stack")) or ("scanned" in stack) == scan:
            return collection
        if scan:
            blocks = [stack[f"block_{i}"] for i in range(repeats)]
            stack = {"scanned": {"block": jax.tree.map(lambda *each: jnp.stack(each), *blocks)}}
        else:
            stacked = stack["scanned"]["block"]
            stack = {f"block_{i}": jax.tree.map(itemgetter(i), stacked) for i in range(repeats)}
        return {**collection, "stack": stack}

    return {name: convert(collection) for name, collection in variables.items()}


def by_sublayer(unrolled: Variables, spec: ModelSpec) -> list[Variables]:
    """Each sub-layer's own variables, in the order that they run."""
    return [
        {
            name: own
            for name, collection in unrolled.items()
            if (own := collection.get("stack", {}).get(block, {}).get(sublayer))
        }
        for block, sublayer in _places(spec)
    ]


def with_sublayers(unrolled: Variables, parts: Sequence[Variables], spec: ModelSpec) -> Variables:
    """`unrolled` with another stack: that of `spec`, whose sub-layers have these variables."""
    result = {name: {**collection, "stack": {}} for name, collection in unrolled.items()}
    for (block, sublayer), part in zip(_places(spec), parts, strict=True):
        for name, own in part.items():
            result.setdefault(name, {"stack": {}})["stack"].setdefault(block, {})[sublayer] = own
    return result


def _places(spec: ModelSpec) -> Iterator[tuple[str, str]]:
    for repeat in range(spec.repeats):
        for index, sublayer in enumerate(spec.block.sublayers):
            yield f"block_{repeat}", sublayer_name(index, sublayer)
