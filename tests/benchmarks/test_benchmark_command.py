"""The command runs and compares like with like. No time is asserted."""

import json
import re
import sys
from unittest import mock

import jax
import pytest

from benchmarks import shape, work_inference
from benchmarks.report import Report
from tests.support import run


def test_both_sides_train_in_turns_through_paxml_main(corpus, tmp_path):
    options = ["--shapes=tiny", "--gating=top2", "--rounds=2", f"--data={corpus}"]
    path = tmp_path / "figures.json"
    printed = run([sys.executable, "-m", "benchmarks", "train", *options, f"--json={path}"])
    result = json.loads(path.read_text())
    (timing,) = result["timings"]
    assert {name: len(each) for name, each in timing["seconds"].items()} == {"ours": 2, "stock": 2}
    assert [figure["held"] for figure in result["figures"] if figure["check"]] == [True, True]
    assert re.search(r"\| train .* against stock .* >= 2.00x +\| (held|MISSED)", printed)


@pytest.mark.parametrize(
    "row, sizes, other", [("scoring", (), "f32"), ("decoding", (16, 4), "bf16")]
)
def test_the_peer_keeps_to_the_rows_precision(row, sizes, other):
    """One float32 input would promote its activations, and halve its speed."""
    lowered = []

    def lower(_, function, *inputs):
        lowered.append(jax.jit(function).lower(*inputs).as_text())

    with mock.patch.object(work_inference, "compiled_for", lower):
        getattr(work_inference, row)("stock", {"": shape.TINY.but(hidden=136)}, *sizes)
    products = re.findall(r"dot_general.*x(?:136|512)x.*", lowered[0])
    assert products and not [product for product in products if other in product]


def test_a_target_is_judged_against_the_fastest_stock_peer():
    report = Report({}, None)
    seconds = {"ours": [1, 1, 9], "stock": [5] * 3, "stock+scan": [2] * 3, "stock+cpu": [1] * 3}
    assert report.case("train", "").speedups(seconds, 3) == 2
    assert [(f.value, f.held) for f in report.figures] == [(5, None), (2, False), (1, None)]
    assert report.is_sound
    report.case("moe", "").check("gap", float("nan"), "%", "<=", 0.05)
    assert not report.is_sound and "FAILED" in report.table()


def test_fresh_shapes_follow_the_seed_and_are_not_all_powers_of_two():
    draws = [shape.shape_set("fresh", seed) for seed in range(50)]
    assert draws[7] == shape.shape_set("fresh", 7) != draws[8]
    assert all(any(s.width.bit_count() > 1 for s in draw.values()) for draw in draws)
