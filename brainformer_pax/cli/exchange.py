"""`import`, `upcycle` and `export`."""

import argparse
import signal
from typing import Any

from brainformer_pax.cli.verb import Output, Verb

_STEP_HELP = "a checkpoint other than the last"


def _import_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, or a folder: a Llama model or an export")
    parser.add_argument("--out", required=True, metavar="RUN", help="a new run folder")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")


def _import(args: argparse.Namespace) -> Output:
    from brainformer_pax.exchange import importing

    _unwind_when_terminated()
    return _written(importing.import_model(args.model, args.out, args.revision))


def _upcycle_arguments(parser: argparse.ArgumentParser) -> None:
    def numbers(text: str) -> list[int]:
        return [int(word) for word in text.split(",")]

    add = parser.add_argument
    add("run", help="a run folder")
    add("--out", required=True, metavar="RUN2", help="a new run folder")
    add("--gating", default="top2", help="any gating, as in top_k(k=3) (default: top2)")
    add("--experts", type=int, default=8, help="in each new sub-layer (default: 8)")
    add("--capacity-factor", type=float, help="the gating's own, or 2 for expert choice")
    add("--every", type=int, metavar="N", help="each Nth dense sub-layer, to the last (default: 2)")
    add("--layers", type=numbers, metavar="I,J", help="or these dense sub-layers, counted from 0")
    add("--text", help="a file, folder or glob to calibrate on (default: Python's documentation)")
    add("--seed", type=int, default=0, help="of the routers")
    add("--step", type=int, help=_STEP_HELP)


def _upcycle(args: argparse.Namespace) -> Output:
    from brainformer_pax.exchange import upcycling

    _unwind_when_terminated()
    names = ("gating", "experts", "capacity_factor", "every", "layers", "text", "seed", "step")
    run, layers, losses = upcycling.upcycle(
        args.run, args.out, **{name: getattr(args, name) for name in names}
    )
    data, text, _ = _written(run)
    if losses:
        text += (
            f"\nLoss on {losses.tokens:,} tokens of {losses.text}: {losses.dense:.4f} dense, "
            f"{losses.upcycled:.4f} upcycled."
        )
    return Output({**data, "layers": layers, "losses": losses and losses._asdict()}, text)


def _export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="a run folder")
    parser.add_argument("--out", metavar="DIR", help="a new folder (default: RUN/export)")
    parser.add_argument("--step", type=int, help=_STEP_HELP)


def _export(args: argparse.Namespace) -> Output:
    from brainformer_pax.exchange import importing

    _unwind_when_terminated()
    folder = importing.export_model(args.run, args.out, args.step)
    return Output({"export": str(folder)}, f"Wrote {folder}")


def _written(run: Any) -> Output:
    from brainformer_pax.reports import description

    record = run.record()
    return Output(
        {"run": str(run.path), **description.as_json(record.model, record.seq_len)},
        f"{description.as_text(record.model, record.seq_len)}\nWrote {run.path}",
    )


def _unwind_when_terminated() -> None:
    """As for Ctrl-C, so that the unfinished folder is removed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


IMPORT = Verb("import", "make a run folder of a public model", _import_arguments, _import)
UPCYCLE = Verb("upcycle", "turn dense sub-layers into experts", _upcycle_arguments, _upcycle)
EXPORT = Verb("export", "write a run's weights as safetensors", _export_arguments, _export)
