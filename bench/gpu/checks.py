"""The steps that check results on a card: the self-test, the example, the tests, the sanitizer."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import machine, workloads
from bench.gpu import card, resumable_tests
from bench.harness import MeasurementError, Run

_MOST_TEST_PROCESSES = 6
_TOY_ROWS = 400


def self_test(run: Run) -> None:
    if card.is_toy(run):
        card.measure(run, self_test_on_the_stand_in)
    else:
        run.note(run.execute(_self_test_command(), card.variables(run)))


def _self_test_command() -> list[str | Path]:
    doctor = sys.executable, "-m", "featstore", "doctor"
    return [*doctor, workloads.data_folder(), "--self-test", "--device", "cuda"]


def self_test_on_the_stand_in(toy: bool) -> None:
    from featstore import cli

    cli.self_test.ROWS = _TOY_ROWS
    with card.open_card(toy):
        assert cli.main(list(map(str, _self_test_command()[3:]))) == 0


def example(run: Run) -> None:
    """The interpreter would take too long over its batches, so a toy run trains on the CPU."""
    device, epochs = ("cpu", "1") if card.is_toy(run) else ("cuda", "5")
    command = [sys.executable, "examples/node_classification.py", "--device", device]
    output = run.execute(
        [*command, "--epochs", epochs], card.variables(run) | {"TQDM_DISABLE": "1"}
    )
    run.note(next(line for line in output.splitlines() if line.startswith("test accuracy")))


def run_tests(run: Run, options: tuple[str, ...] = ("-m", "gpu")) -> None:
    """Runs the tests marked `gpu`, in several processes, as most of their time goes on compiling.

    A process that crashes, hangs or loses its CUDA context is replaced, and the next test goes on.
    """
    count = max(min(machine.cores() // 2, _MOST_TEST_PROCESSES), 1)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(count) as pool:
        records = [Path(folder, str(number)) for number in range(count)]
        list(pool.map(lambda record: _run_share(run, options, record, count), records))
        outcomes = {}
        for record in records:
            outcomes |= resumable_tests.read_outcomes(record)
    if not outcomes:
        cause = "the time was up" if time.monotonic() >= run.deadline else "the log says"
        raise MeasurementError(f"no test was started, as {cause}")
    totals = Counter(outcomes.values())
    run.table("Tests", [{"outcome": outcome, "tests": total} for outcome, total in totals.items()])
    bad = [f"{how}: {test}" for test, how in outcomes.items() if how not in ("passed", "skipped")]
    if bad:
        summary = f"{len(bad)} of {len(outcomes)} tests did not pass; the log has the tracebacks"
        raise MeasurementError("\n".join([summary, *bad[:50]]))


def _run_share(run: Run, options: tuple[str, ...], record: Path, count: int) -> None:
    command = [sys.executable, "-m", "pytest", "-p", resumable_tests.__name__, *options]
    command += ["-q", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    command += [f"--record={record}", "--share", record.name, str(count)]
    before = None
    while (outcomes := resumable_tests.read_outcomes(record)) != before:
        before = outcomes
        try:
            run.execute(command, card.variables(run))
        except MeasurementError:
            if resumable_tests.NOT_RUN in resumable_tests.read_outcomes(record).values():
                continue
        return


def memcheck(run: Run) -> None:
    # Without torch's cache each tensor is an allocation of its own, so an overrun shows.
    _sanitize(run, "memcheck", {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def racecheck(run: Run) -> None:
    _sanitize(run, "racecheck", {})


def _sanitize(run: Run, tool: str, variables: dict[str, str]) -> None:
    """Runs the self-test, which launches every kernel, under one of compute-sanitizer's tools."""
    if card.is_toy(run):
        run.note("Not run: compute-sanitizer needs a card.")
        return
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if sanitizer is None:
        raise MeasurementError(f"compute-sanitizer is neither on the PATH nor in {toolkit}")
    # Triton and featstore both ask CUDA things to which an error is an ordinary answer.
    options = ["--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
    variables |= card.variables(run) | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}
    output = run.execute([sanitizer, *options, *_self_test_command()], variables)
    run.note(output.strip().splitlines()[-1])
