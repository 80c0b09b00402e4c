"""The paper's blocks and baselines as Fiddle configs, each registered by name for BLOCK.

Calling one gives a `Block`; `.as_buildable()` gives its config. docs/models.md says which
parts of the two Brainformer blocks are reconstructed.
"""

from fiddle.experimental.auto_config import auto_config

from brainformer_pax.blocks.spec import Attention, Block, Dense, MoE
from brainformer_pax.errors import BrainformerError
from brainformer_pax.registry import register_block


@register_block("brainformer1")
@auto_config
def brainformer1(width: int = 1024, head_width: int = 64) -> Block:
    attention = Attention(heads=max(1, round(20 * width / 1024)), head_width=head_width)
    dense = Dense(hidden=3 * width // 2)
    moe = MoE(hidden=2 * width, gating="expert_choice")
    return Block(width, [attention, moe, dense, moe, dense, moe, attention, dense])


@register_block("brainformer2")
@auto_config
def brainformer2(width: int = 768, head_width: int = 64) -> Block:
    attention = Attention(heads=max(1, round(12 * width / 768)), head_width=head_width)
    dense = Dense(hidden=8 * width // 3)
    moe = MoE(hidden=2 * width, gating="expert_choice", capacity_factor=2)
    return Block(width, [attention, moe, dense, moe, dense, moe, attention, dense])


@register_block("glam")
@auto_config
def glam(width: int = 768, head_width: int = 64) -> Block:
    attention = Attention(head_width=head_width)
    moe = MoE(activation="relu", gating="top2", capacity_factor=2)
    return Block(width, [attention, moe, attention, Dense()])


@register_block("transformer")
@auto_config
def transformer(width: int = 768, head_width: int = 64) -> Block:
    return Block(width, [Attention(head_width=head_width), Dense()])


@register_block("primer_ez")
@auto_config
def primer_ez(width: int = 768, head_width: int = 64) -> Block:
    # Two matrices of 6 x width hold as many weights as the transformer's three of 4 x width.
    dense = Dense(hidden=6 * width, activation="squared_relu")
    return Block(width, [Attention(head_width=head_width, conv=3), dense])


@register_block("searched")
@auto_config
def searched(width: int = 64, head_width: int = 32) -> Block:
    """The best block of the search in docs/search.md, which found it at these default sizes."""
    narrow = Dense(width=0.75, hidden=3 * width, activation="gelu")
    attention = Attention(heads=max(1, round(1.5 * width / head_width)), head_width=head_width)
    return Block(width, [narrow, attention, Dense(hidden=3 * width)])


@register_block("rearranged")
def rearranged(order: str = "amdmdmad", width: int = 1024, head_width: int = 64) -> Block:
    """Block 1's attention, MoE and dense sub-layers, in an `order` of their initials."""
    by_initial = {part.name[0]: part for part in brainformer1(width, head_width).sublayers}
    if not set(order.lower()) <= by_initial.keys():
        raise BrainformerError(f"rearranged: order is made of a, m and d, got {order!r}.")
    return Block(width, [by_initial[initial] for initial in order.lower()])
