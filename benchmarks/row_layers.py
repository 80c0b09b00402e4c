"""The MoE layer, scoring and decoding. Both sides have the same weights, and must agree."""

import functools
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from benchmarks.processes import Process, workers
from benchmarks.report import Case, Seconds
from benchmarks.session import Session
from benchmarks.shape import EXPERTS_PER_TOKEN, Shape

MOE_PEERS = ("stock",)
# Which of these is the faster depends on the shape.
SCORING_PEERS = ("stock", "stock+dense_top2")
DECODING_PEERS = ("stock", "stock+one_hot")

PROMPT_TOKENS = 16
# How much more a token may cost in a longer group, for the time to count as linear.
LINEAR = 1.25

# A label for each entry of a comparison: (contender, the name of its work).
Entries = Mapping[str, tuple[str, str]]
Workers = Mapping[str, Process]


def moe(session: Session) -> None:
    whole_model = ["one_hot", "scan", "remat", "qkv", "chunked", "summaries", "dense_top2"]
    contenders = session.contenders(*MOE_PEERS, without=whole_model)
    for title, shape, running in _each_shape(session, contenders):
        small = 64 if shape.is_tiny else 1024
        large = 4 * small
        for gating in session.gatings:
            layer = shape.but(gating=gating)
            shared = {str(n): layer.but(batch=large // n, length=n) for n in (small, large)}
            longer = {str(n * large): layer.but(batch=1, length=n * large) for n in (3, 10)}
            _prepare(running, "work_moe:prepare", {**shared, **longer}, shared)
            for group, least in zip(shared, (2, 3), strict=True):
                case = session.report.case("moe", f"{title}, {gating}, groups of {group}")
                seconds, results = _compare(
                    session, case, running, {n: (n, group) for n in running}
                )
                case.speedups(seconds, least)
                for peer in contenders[1:]:
                    # The median, since the two drop different tokens and round near ties apart.
                    gaps = np.linalg.norm(results[peer] - results["ours"], axis=-1)
                    gap = np.median(gaps / np.linalg.norm(results[peer], axis=-1), axis=-1).max()
                    case.check(f"outputs and gradients, off {peer}'s by", gap, "%", "<=", 0.05)

            case = session.report.case("moe", f"{title}, {gating}, one group")
            entries = {f"ours, {n} tokens": ("ours", n) for n in (str(large), *longer)}
            base, *others = _compare(session, case, running, entries)[0].values()
            for tokens, samples in zip(longer, others, strict=True):
                each = [seconds * large / int(tokens) for seconds in samples]
                case.ratio(f"a token's time at {tokens} over {large}", each, base, "<=", LINEAR)


def scoring(session: Session) -> None:
    contenders = session.contenders(*SCORING_PEERS, without=["summaries"])
    for title, shape, running in _each_shape(session, contenders):
        ours = {gating: shape.but(gating=gating) for gating in session.gatings}
        _prepare(running, "work_inference:scoring", ours, {"top2": shape})
        entries = {peer: (peer, "top2") for peer in contenders[1:]}
        for gating in ours:
            for work in (gating, f"{gating}, training forward"):
                entries[f"ours, {work}"] = "ours", work
        case = session.report.case("scoring", title)
        seconds, scores = _compare(session, case, running, entries)
        for gating in ours:
            label = f"ours, {gating}"
            case.speedups(seconds, 3, ours=label)
            forward = seconds[f"{label}, training forward"]
            case.ratio(f"time of {label} over training's pass", seconds[label], forward, "<=", 1.3)
            load = running["ours"].ask(("digest", f"{gating}, load"))
            case.figure(f"{gating}: experts a token", load, "")
            gap = abs(load / EXPERTS_PER_TOKEN - 1)
            case.check(f"{gating}: load, off {EXPERTS_PER_TOKEN} by", gap, "%", "<=", 0.15)
        for peer in contenders[1:] if "top2" in ours else ():
            # An unrelated model's score would be off by about sqrt(tokens).
            gap = np.abs(scores[peer] - scores["ours, top2"]).mean() / np.sqrt(shape.length)
            case.check(f"scores, off {peer}'s by, over sqrt(tokens)", gap, "", "<=", 0.25)


def decoding(session: Session) -> None:
    contenders = session.contenders(*DECODING_PEERS, without=["summaries", "dense_top2"])
    for name, shape, running in _each_shape(session, contenders):
        new = 32 if shape.counts.total_params < 2e8 else 16
        title, sizes = f"{name}, {new} new tokens", (PROMPT_TOKENS, new)
        # Cut-offs are calibrated on a model's first case, so the larger batch leads.
        stock = {str(batch): shape.but(batch=batch, length=256) for batch in (32, 1)}
        ours = {f"{g}, {b}": s.but(gating=g) for g in session.gatings for b, s in stock.items()}
        _prepare(running, "work_inference:decoding", ours, stock, *sizes)
        for batch in reversed(stock):
            case = session.report.case("decoding", f"{title}, batch {batch}")
            entries = {peer: (peer, batch) for peer in contenders[1:]}
            entries |= {f"ours, {g}": ("ours", f"{g}, {batch}") for g in session.gatings}
            seconds, tokens = _compare(session, case, running, entries)
            _check_lengths(case, tokens, new)
            for gating in session.gatings:
                case.speedups(seconds, 3, ours=f"ours, {gating}")
            for peer in contenders[1:] if batch != "1" and "ours, top2" in tokens else ():
                # In bfloat16 a near tie can fall either way, and the texts then part for good.
                pairs = zip(tokens[peer], tokens["ours, top2"], strict=True)
                alike = statistics.mean(list(one[:2]) == list(other[:2]) for one, other in pairs)
                case.check(f"rows whose first two tokens are {peer}'s", alike, "%", ">=", 0.25)

        alone = shape.but(gating=session.gatings[0], batch=1, length=1024)
        ours = {f"ours, {count} experts": alone.but(experts=count) for count in (8, 64)}
        _prepare(running, "work_inference:decoding", ours, {}, *sizes)
        case = session.report.case("decoding", f"{title}, batch 1, {alone.gating}")
        seconds, tokens = _compare(session, case, running, {n: ("ours", n) for n in ours})
        _check_lengths(case, tokens, new)
        few, many = seconds.values()
        case.ratio("time at 64 experts over 8", many, few, "<=", 1.3)


def _each_shape(session: Session, contenders: list[str]) -> Iterator[tuple[str, Shape, Workers]]:
    with workers(contenders, session.new_folder()) as running:
        for title, shape in session.shapes.items():
            yield title, shape, running


def _prepare(
    running: Workers, function: str, ours: dict[str, Shape], stock: dict[str, Shape], *more: Any
) -> None:
    """All compile at the same time."""
    cases = {name: ours if name == "ours" else stock for name in running}
    asked = [name for name in running if cases[name]]
    for name in asked:
        running[name].send(("prepare", f"benchmarks.{function}", name, cases[name], *more))
    for name in asked:
        running[name].receive()


def _compare(
    session: Session, case: Case, running: Workers, entries: Entries
) -> tuple[Seconds, dict[str, Any]]:
    """Each entry's times, and the result of its untimed first run."""
    results = {label: running[who].ask(("digest", work)) for label, (who, work) in entries.items()}
    seconds = session.take_turns(
        {
            label: functools.partial(running[who].ask, ("time", work))
            for label, (who, work) in entries.items()
        }
    )
    case.timings(seconds)
    return seconds, results


def _check_lengths(case: Case, tokens: Mapping[str, Any], new: int) -> None:
    fewest = min(len(row) for rows in tokens.values() for row in rows)
    case.check("fewest new tokens in a row", fewest, "", ">=", new)
