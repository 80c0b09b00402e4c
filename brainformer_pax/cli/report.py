"""`report`."""

import argparse

from brainformer_pax.cli.verb import Output, Verb


def _arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="FOLDER", help="a study, a comparison or run folders")
    add("--out", help="the page (default: report.html in the folder, or here for several)")
    add("--baseline", metavar="NAME", help="another of a comparison's contenders")


def _report(args: argparse.Namespace) -> Output:
    from brainformer_pax.reports import report

    written = report.write(args.folders, args.out, args.baseline)
    plots = (
        f", and its plots in {written['plots'][0].rpartition('/')[0]}" if written["plots"] else ""
    )
    return Output(written, f"Wrote {written['report']}{plots}")


REPORT = Verb("report", "draw runs, a comparison or a study on one HTML page", _arguments, _report)
