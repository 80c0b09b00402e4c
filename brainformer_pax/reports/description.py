"""A model's block as a diagram, with its counts."""

from typing import Any

from brainformer_pax.blocks import counts, storage, text
from brainformer_pax.blocks.spec import ModelSpec
from brainformer_pax.layers.plugins import FACTS
from brainformer_pax.reports.units import short


def as_json(spec: ModelSpec, seq_len: int) -> dict[str, Any]:
    totals = counts.count(spec, FACTS, seq_len)._asdict()
    return {**storage.model_to_json(spec), "block_text": text.format_block(spec.block), **totals}


def as_text(spec: ModelSpec, seq_len: int) -> str:
    block, total = spec.block, counts.count(spec, FACTS, seq_len)
    labels = [text.format_sublayer(sublayer) for sublayer in block.sublayers]
    column = max(map(len, labels))
    lines = [
        f"embedding {spec.vocab_size:,} x {block.width:,}",
        f"┌─{f'─ block x {spec.repeats} ':─<{column}}─┐ {'total':>8} {'activated':>9}",
    ]
    for label, sublayer in zip(labels, block.sublayers, strict=True):
        part = counts.count_sublayer(sublayer, block.width, FACTS, seq_len)
        lines.append(
            f"│ {label:<{column}} │ {short(part.total_params):>8} {short(part.activated_params):>9}"
        )
    return "\n".join(
        [
            *lines,
            f"└─{'─' * column}─┘",
            f"total parameters      {total.total_params:,} ({short(total.total_params)})",
            f"activated parameters  {total.activated_params:,} ({short(total.activated_params)})",
            f"FLOPs a token         {total.flops_per_token:,} forward, at length {seq_len:,}",
        ]
    )
