"""Times each row beside stock Praxis, taking turns, and prints which targets held.

The exit status is 1 if a row crashed or the two sides' results differ, and 0 for a mere miss.
"""

import argparse
import dataclasses
import os
import pathlib
import pkgutil
import secrets
import sys
import tempfile
from typing import Any

import jax

from benchmarks import peer, shape
from benchmarks.processes import ContenderError
from benchmarks.report import Report
from benchmarks.session import Session
from brainformer_pax.data import sources
from brainformer_pax.errors import BrainformerError

ROWS = {
    "train": "row_train:train",
    "launch": "row_train:launch",
    "moe": "row_layers:moe",
    "scoring": "row_layers:scoring",
    "decoding": "row_layers:decoding",
    "input": "row_overheads:input_memory",
    "command": "row_overheads:command",
}
_SIZES = [field.name for field in dataclasses.fields(shape.Shape) if field.name != "gating"]


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    try:
        if unknown := [row for row in args.rows if row not in ROWS]:
            raise ValueError(f"No row is called {unknown[0]}: choose from {', '.join(ROWS)}.")
        shapes = _shapes(args)
        peers = [] if args.only else args.peers and [peer.Peer(name) for name in args.peers]
        sources.resolve(args.data, "train")
    except (ValueError, BrainformerError) as error:
        parser.error(str(error))

    report = Report(_setting(args, shapes), args.json)
    report.save()
    print("{processor}, {cores} cores; jax {jax} on {device}; seed {seed}".format(**report.setting))
    for name, sizes in shapes.items():
        print(f"  {name}: {sizes}", flush=True)
    with tempfile.TemporaryDirectory(prefix="benchmarks") as folder:
        session = Session(
            shapes=shapes,
            gatings=[args.gating] if args.gating else shape.GATINGS,
            peers=peers,
            rounds=args.rounds,
            launches=args.launches,
            log_every=args.log_every,
            data=args.data,
            folder=pathlib.Path(folder),
            report=report,
        )
        for row in args.rows or ROWS:
            try:
                pkgutil.resolve_name(f"benchmarks.{ROWS[row]}")(session)
            except ContenderError as error:
                report.error(row, error)
    report.save()
    print(f"\n{report.table()}")
    return 0 if report.is_sound else 1


def _parser() -> argparse.ArgumentParser:
    options = "".join(f"\n  +{name:11} {meaning}" for name, meaning in peer.OPTIONS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"A peer is `stock`, unrolled with nothing rematerialized, and any of:{options}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; all by default")
    add("--shapes", nargs="+", choices=shape.SETS, help="fresh and paper by default")
    add("--seed", type=int, default=secrets.randbelow(10_000), help="draws the fresh shapes")
    for name in _SIZES:
        add(f"--{name}", type=_positive, help="changes one shape: the first of --shapes, if given")
    add("--gating", choices=shape.GATINGS, help="both by default")
    sides = parser.add_mutually_exclusive_group()
    sides.add_argument("--peers", nargs="+", metavar="PEER", help="such as stock stock+scan+remat")
    sides.add_argument("--only", choices=["ours"], help="no peer")
    add("--data", default=sources.PYTHON_DOCS, help="text: a file, a folder or a glob")
    add("--rounds", type=_positive, help="3 to 15 by default, fewer for slower work")
    add("--launches", type=_positive, default=1, help="rounds of the launch row")
    add("--log-every", type=_positive, help="steps between both sides' summaries; 100 by default")
    add("--json", type=pathlib.Path, metavar="FILE", help="every figure and sample")
    return parser


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def _shapes(args: argparse.Namespace) -> dict[str, shape.Shape]:
    sets = [shape.shape_set(name, args.seed) for name in args.shapes or ("fresh", "paper")]
    shapes = {name: sizes for each in sets for name, sizes in each.items()}
    if given := {name: getattr(args, name) for name in _SIZES if getattr(args, name)}:
        base = next(iter(shapes.values())) if args.shapes else shape.Shape()
        return {"given": base.but(**given)}
    return shapes


def _setting(args: argparse.Namespace, shapes: dict[str, shape.Shape]) -> dict[str, Any]:
    lines = pathlib.Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "arguments": sys.argv[1:],
        "processor": next(names, "unknown"),
        "cores": len(os.sched_getaffinity(0)),
        "jax": jax.__version__,
        "device": jax.devices()[0].device_kind,
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "seed": args.seed,
        "shapes": {name: {size: getattr(s, size) for size in _SIZES} for name, s in shapes.items()},
    }


if __name__ == "__main__":
    sys.exit(main())
