"""Presets of `brainformer compare`, at a size for a laptop."""

from brainformer_pax import registry
from brainformer_pax.comparison.config import Budget, Comparison, Contender, register_comparison
from brainformer_pax.data.sources import PYTHON_DOCS
from brainformer_pax.training.experiment import Experiment

RATES = (0.015, 0.03, 0.06)


class Small(Experiment):
    """GLaM at a sixth of the width and a third of the depth."""

    BLOCK, WIDTH, HEAD_WIDTH, REPEATS, NUM_EXPERTS = "glam", 128, 64, 2, 8
    TRAIN_DATA = PYTHON_DOCS
    VOCAB_SIZE = 2048
    SEQ_LEN = 128
    BATCH_SIZE = 16
    EVAL_TOKENS = 1 << 15
    LEARNING_RATE = 0.03
    DECAY_START = 100
    CHECKPOINTS_TO_KEEP = 1


@register_comparison("custom")
def custom() -> Comparison:
    """For contenders that all come from the command line."""
    return Comparison(Small)


@register_comparison("paper")
def paper() -> Comparison:
    """The paper's line-up. WIDTH is everyone's, and REPEATS is GLaM's, which the rest match."""
    contenders = [
        Contender("glam", {"BLOCK": "glam"}),
        Contender("glam_expert_choice", {"BLOCK": "glam", "GATING": "expert_choice"}),
        Contender("dense", {"BLOCK": "transformer"}),
        Contender("primer_ez", {"BLOCK": "primer_ez"}),
        Contender("brainformer1", {"BLOCK": "brainformer1"}),
        Contender("brainformer2", {"BLOCK": "brainformer2"}),
    ]
    return Comparison(Small, contenders, rates=RATES, match=True)


@register_comparison("gatings")
def gatings() -> Comparison:
    """Every registered gating, a plugin's too, on the one BLOCK."""
    # At its default, top_k is top2.
    written = {"top2": "top2", "top_k": "top_k(k=3)"}
    names = dict.fromkeys(["top2", *registry.names("gating")])
    contenders = [Contender(name, {"GATING": written.get(name, name)}) for name in names]
    return Comparison(Small, contenders, rates=RATES)


@register_comparison("order_vs_ratio")
def order_vs_ratio() -> Comparison:
    """Block 1's eight sub-layers in other orders, and in other ratios at a like order.

    Orders cost the same, so the budget is in tokens, which keeps the clock's noise out.
    """

    def arranged(order: str, *groups: str) -> Contender:
        return Contender(order, {"BLOCK": f"rearranged(order={order})"}, groups=groups)

    orders = ("admdamdm", "aamdmdmd", "ammmaddd", "mdamdmda")
    ratios = ("amdmdmdm", "amadamad", "ammmammm", "adddaddd")
    contenders = [
        arranged("amdmdmad", "order", "ratio"),
        *(arranged(order, "order") for order in orders),
        *(arranged(order, "ratio") for order in ratios),
    ]
    return Comparison(Small, contenders, Budget("tokens", 1 << 20), match=True)
