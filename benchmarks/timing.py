"""Side-by-side timing. It needs only JAX."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax


class Timing(NamedTuple):
    median: float
    fastest: float
    slowest: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Timing":
        return cls(statistics.median(seconds), min(seconds), max(seconds))

    def __str__(self) -> str:
        scale, unit = (1, "s") if self.slowest >= 10 else (1e3, "ms")
        median, fastest, slowest = (f"{scale * seconds:.4g}" for seconds in self)
        return f"{median} {unit} ({fastest}-{slowest})"


def side_by_side(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, Timing]:
    """Takes turns, after one untimed round, so that the machine's moods fall on all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - start)
    return {name: Timing.of(times[1:]) for name, times in seconds.items()}
