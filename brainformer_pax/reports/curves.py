"""Plots of runs: loss against time and tokens, and the load on each expert."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker

from brainformer_pax.comparison.curves import Curve
from brainformer_pax.reports import pictures
from brainformer_pax.reports.page import Html
from brainformer_pax.reports.pictures import GREY, Plots
from brainformer_pax.validation import matches

_AXES = {"seconds": ("time", "seconds of training"), "tokens": ("tokens", "tokens trained on")}
_DASHES = ("-", "--", ":", "-.")
_MOST_LAYER_TICKS = 12


def style(index: int) -> dict[str, Any]:
    colours = matplotlib.color_sequences["tab10"]
    dashes, colour = divmod(index, len(colours))
    return {"color": colours[colour], "linestyle": _DASHES[dashes % len(_DASHES)]}


def loss_figures(
    plots: Plots,
    prefix: str,
    seeds: Mapping[str, Sequence[Curve]],
    caption: str,
    target: float | None = None,
) -> list[Html]:
    """A line for each name: the mean of its curves, in a band from the lowest to the highest."""
    figures = []
    for field, (name, x_label) in _AXES.items():
        axes = pictures.new_plot(x_label, "held-out loss (nats a token)")
        for index, (label, curves) in enumerate(seeds.items()):
            if not curves:
                continue
            x, losses = _on_one_grid(curves, field)
            look = {**style(index), "marker": "o", "markersize": 2.5 if len(x) <= 40 else 0}
            axes.plot(x, losses.mean(axis=0), label=pictures.label(label), lw=1.4, **look)
            axes.fill_between(
                x, losses.min(axis=0), losses.max(axis=0), color=look["color"], alpha=0.18, lw=0
            )
        if target is not None:
            axes.axhline(target, c=GREY, ls="--", lw=1, zorder=1)
        axes.set_xlim(left=0)
        if field == "tokens":
            axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        figures.append(
            plots.figure(f"{prefix}loss_by_{name}", axes, f"Loss against {name}. {caption}")
        )
    return figures


def _on_one_grid(curves: Sequence[Curve], field: str) -> tuple[np.ndarray, np.ndarray]:
    """Seeds are evaluated at slightly different moments. Gives [points] and [curves, points]."""
    xs = [np.array([getattr(point, field) for point in curve.points]) for curve in curves]
    # Only where every seed has a figure, so that nothing is made up.
    start, stop = max(x[0] for x in xs), min(x[-1] for x in xs)
    grid = np.unique(np.clip(xs[0], start, stop)) if start <= stop else np.array([start])
    losses = [[point.loss for point in curve.points] for curve in curves]
    return grid, np.array([np.interp(grid, x, y) for x, y in zip(xs, losses, strict=True)])


def load_figure(plots: Plots, name: str, title: str, line: Mapping[str, Any]) -> Html | None:
    """From a line of metrics.jsonl, if it has any routing in it."""
    is_causal = "eval_routing" in line
    layers = line.get("eval_routing" if is_causal else "train_routing") or {}
    layers = {k: v for k, v in layers.items() if matches(v.get("load"), list[float])}
    if not layers:
        return None
    # By number, since `block_10` sorts before `block_2`.
    names = sorted(layers, key=lambda layer: [(len(part), part) for part in layer.split("/")])
    shares = np.full((len(names), max(len(v["load"]) for v in layers.values())), np.nan)
    for row, layer in zip(shares, names, strict=True):
        load = np.array(layers[layer]["load"])
        row[: len(load)] = load / (load.mean() or 1)

    axes = pictures.new_plot("expert", "MoE layer", size=(3.8, 2.6))
    axes.grid(False)
    axes.set_title(pictures.label(title), fontsize=10)
    image = axes.imshow(shares, aspect="auto", cmap="RdBu_r", vmin=0, vmax=2, interpolation="none")
    axes.figure.colorbar(image, ax=axes, extend="max", label="load over the mean")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(_MOST_LAYER_TICKS, integer=True, min_n_ticks=1))

    def mean(figure: str) -> float:
        return float(np.mean([layer.get(figure) or 0 for layer in layers.values()]))

    caption = (
        f"{title}, {'held-out text' if is_causal else 'one training batch'} at step "
        f"{line['step']:,}: {mean('experts_per_token'):.2f} experts a token, and none for "
        f"{mean('unrouted'):.0%} of tokens. The busiest has {np.nanmax(shares):.1f} times the mean."
    )
    return plots.figure(name, axes, caption, class_="load")
