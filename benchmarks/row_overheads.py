"""The input pipeline's memory, and the `brainformer` command's start. Neither has a model."""

import functools
import pathlib
import statistics
import subprocess
import sys
import time

from benchmarks.child import status_bytes
from benchmarks.processes import ContenderError, environment, workers
from benchmarks.session import Session
from brainformer_pax.data import sources

COPIES = 10
# The growth that still counts as flat: the allocator's noise.
FLAT_MIB = 32
# What any experiment's file has to import. `paxml.main` imports more.
IMPORT_PAX = "from paxml import base_experiment, tasks_lib"

_MIB = 2**20
_BATCHES_A_COPY = 100


def input_memory(session: Session) -> None:
    """The text is one file, which is the case that streaming has to survive."""
    folder, corpora = session.new_folder(), {"1x": 1, f"{COPIES}x": COPIES}
    with workers(corpora, folder) as running:
        for name, copies in corpora.items():
            _write_copies(session.data, folder / f"{name}.txt", copies)
            arguments = folder / f"{name}.txt", session.tokenizer_path(), copies * _BATCHES_A_COPY
            running[name].send(("call", f"{__name__}:read_corpus", *arguments))
        added = {name: process.receive() / _MIB for name, process in running.items()}
    case = session.report.case(
        "input", f"{(folder / '1x.txt').stat().st_size / _MIB:.1f} MiB of text"
    )
    for name, mib in added.items():
        case.figure(f"peak memory less imports at {name}", mib, "MiB")
    once, many = added.values()
    case.figure(f"growth at {COPIES}x", many - once, "MiB", "<=", FLAT_MIB)


def read_corpus(text: pathlib.Path, vocab_path: pathlib.Path, batches: int) -> int:
    """Tokenizes and reads batches, in a new process. Gives the bytes this added to its peak."""
    from praxis import pax_fiddle

    from brainformer_pax.data.inputs import TextInput

    before = status_bytes("VmRSS")
    source = pax_fiddle.Config(
        TextInput,
        name="train",
        is_training=True,
        batch_size=8,
        data=str(text),
        vocab_path=str(vocab_path),
        cache_dir=str(text.with_suffix(".tokens")),
    ).Instantiate()
    for _ in range(batches):
        source.get_next()
    return status_bytes("VmHWM") - before


def _write_copies(data: str, path: pathlib.Path, copies: int) -> None:
    parts = [part for source in sources.resolve(data, "train") for part in source.parts]
    with path.open("w", encoding="utf-8") as file:
        for part in copies * parts:
            for document in part.documents():
                file.writelines(document)
                file.write("\n")


def command(session: Session) -> None:
    brainformer = [str(pathlib.Path(sys.executable).with_name("brainformer"))]
    commands = {
        "importing Pax": [sys.executable, "-c", IMPORT_PAX],
        "--help": [*brainformer, "--help"],
        "list": [*brainformer, "list"],
        "describe": [*brainformer, "describe", "Brainformer1_8B64E"],
    }
    case, cache = session.report.case("command", "brainformer"), session.new_folder()
    seconds = session.take_turns(
        {name: functools.partial(_seconds, words, cache) for name, words in commands.items()}
    )
    case.timings(seconds)
    medians = {name: statistics.median(samples) for name, samples in seconds.items()}
    case.figure("--help", medians["--help"], "s", "<=", 1)
    for verb in ("list", "describe"):
        extra = medians[verb] - medians["importing Pax"]
        case.figure(f"{verb}, beyond importing Pax", extra, "s", "<=", 1)


def _seconds(words: list[str], cache: pathlib.Path) -> float:
    start = time.perf_counter()
    result = subprocess.run(words, env=environment(cache), capture_output=True, text=True)
    if result.returncode:
        raise ContenderError(f"{' '.join(words)} failed:\n{result.stderr[-3000:]}")
    return time.perf_counter() - start
