"""The sizes of a benchmarked GLaM model, and the sets of them."""

import dataclasses
import random
from typing import Any, Literal

from brainformer_pax.blocks import counts
from brainformer_pax.blocks.spec import Attention, Block, Dense, ModelSpec, MoE

HEAD_WIDTH = 64
EXPERTS_PER_TOKEN = 2
GATINGS = ("top2", "expert_choice")


@dataclasses.dataclass(frozen=True)
class Shape:
    """Every other layer is MoE. A routing group is one of the `batch` rows of `length` tokens."""

    width: int = 256
    hidden: int = 1024
    layers: int = 6
    experts: int = 32
    vocab: int = 32_000
    batch: int = 4
    length: int = 1024
    gating: str = "top2"
    # Praxis's relative bias slows the peer many times over.
    positions: Literal["none", "relative"] = "none"

    def __post_init__(self) -> None:
        if self.width % HEAD_WIDTH or self.layers % 2 or self.vocab % 128:
            raise ValueError("width is a multiple of 64, layers of 2 and vocab of 128.")

    def __str__(self) -> str:
        return (
            f"d {self.width}, hidden {self.hidden}, {self.layers} layers, {self.experts} experts, "
            f"vocabulary {self.vocab}, {self.batch} x {self.length}"
        )

    def but(self, **changes: Any) -> "Shape":
        return dataclasses.replace(self, **changes)

    @property
    def is_tiny(self) -> bool:
        """It only shows that the benchmarks run, so they shrink their other sizes too."""
        return self.but(gating=TINY.gating) == TINY

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    @property
    def moe(self) -> MoE:
        return MoE(
            hidden=self.hidden,
            activation="relu",
            experts=self.experts,
            gating=self.gating,
            capacity_factor=EXPERTS_PER_TOKEN,
        )

    @property
    def spec(self) -> ModelSpec:
        attention = Attention(head_width=HEAD_WIDTH, positions=self.positions)
        block = Block(self.width, [attention, self.moe, attention, Dense(hidden=self.hidden)])
        return ModelSpec(block, self.layers // 2, self.vocab)

    @property
    def counts(self) -> counts.Counts:
        return counts.count(self.spec, seq_len=self.length)


TINY = Shape(64, 128, 2, experts=8, vocab=512, batch=2, length=64)
# GLaM 100M's widths and vocabulary. It has 12 layers and 32 experts, too many for a CPU's memory.
PAPER = Shape(768, 3072, 4, experts=16, vocab=256_000, batch=2)
TUNING = {
    "tuning small": Shape(192, 768, 4, experts=8, vocab=8192, batch=8, length=256),
    "tuning medium": Shape(),
    "tuning large": Shape(640, 2560, 2, experts=16, vocab=32_000, batch=2),
}
SETS = ("tiny", "tuning", "paper", "fresh")


def shape_set(name: str, seed: int) -> dict[str, Shape]:
    fixed = {"tiny": {"tiny": TINY}, "tuning": TUNING, "paper": {"paper": PAPER}}
    return _fresh(seed) if name == "fresh" else fixed[name]


def _fresh(seed: int) -> dict[str, Shape]:
    """At least one of the two widths is not a power of two."""
    pick = random.Random(seed).choice
    small = pick([128, 192, 256, 320])
    large = pick([448, 576, 704] if small in (128, 256) else [448, 512, 576, 704])

    def draw(width: int, layers: list[int], vocabs: range, batches: list[tuple[int, int]]) -> Shape:
        hidden = width * pick([4, 5, 6, 7, 8]) // 2
        return Shape(width, hidden, pick(layers), pick([8, 16, 32]), pick(vocabs), *pick(batches))

    return {
        "fresh small": draw(
            small, [2, 4, 6], range(4096, 16_385, 128), [(8, 256), (4, 512), (4, 768), (2, 1024)]
        ),
        "fresh large": draw(large, [2, 4], range(24_576, 50_305, 128), [(4, 768), (2, 1024)]),
    }
