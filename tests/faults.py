"""Plants faults, one at a time in a copy of the checkout, and checks that tests catch each.

Run it as `python -m tests.faults [NAME ...]`. A fault in a kernel has the kernels compiled again.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import ROOT

KERNELS = "kernels/featstore_kernels"
TESTS_FAILED, CRASH = 1, "a crash"


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str
    """pytest's arguments."""


FAULTS = {
    "failed-write-back-drops-rows": Fault(
        "featstore/embedding/write_back.py",
        "self._clock.publish(self._dirty[dirty], dirty.astype(np.int32), used=False)",
        "pass",
        "tests/embedding/test_paging.py -k failed_transfer",
    ),
    "gradient-is-not-copied": Fault(
        "featstore/embedding/gradients.py",
        "values.clone(memory_format=torch.contiguous_format)",
        "values.contiguous()",
        "tests/embedding/test_against_torch.py -k sgd",
    ),
    "gradient-is-unscaled-twice": Fault(
        "featstore/embedding/gradients.py",
        "collected.is_unscaled = True",
        "pass",
        "tests/embedding/test_against_torch.py -k sgd",
    ),
    "edits-to-a-state-dict-are-lost": Fault(
        "featstore/embedding/state_dicts.py",
        "self._rows.copy_in(table, snapshot)",
        "pass",
        "tests/embedding/test_against_torch.py -k sgd",
    ),
    "write-hides-anothers-change": Fault(
        "featstore/storage/watches.py",
        "if not was_changed and (now",
        "if (now",
        "tests/test_changed_sources.py -k hide",
    ),
    "cache-is-filled-within-a-tick": Fault(
        "featstore/storage/watches.py",
        "time.sleep(0.001)",
        "break",
        "tests/test_changed_sources.py -k tick",
    ),
    "update-skips-slots": Fault(
        "featstore/cache/tiers.py",
        "(slots < self.capacity.slots))",
        "(slots < 0))",
        "tests/test_feature.py::test_read_update_read",
    ),
    "failed-write-keeps-cache": Fault(
        "featstore/cache/row_cache.py",
        "self.tiers = None  # Some copies",
        "pass  # Some copies",
        "tests/storage/test_reader.py -k half_way",
    ),
    "update-keeps-version": Fault(
        "featstore/cache/row_cache.py",
        "self.version += 1\n        try:",
        "try:",
        "tests/pipeline/test_repeatable.py -k update",
    ),
    "writer-does-not-wait": Fault(
        "featstore/runtime/threads.py",
        "while self._readers and self._readers - {threading.get_ident()}:",
        "while False:",
        "tests/test_feature_sharing.py",
    ),
    "read-takes-no-lock": Fault(
        "featstore/runtime/threads.py",
        "self._readers.add(threading.get_ident())",
        "pass",
        "tests/test_in_memory.py -k all_of_an_update",
    ),
    "read-takes-no-lease": Fault(
        "featstore/cache/row_cache.py",
        "            self._gpu_hits += gpu_hits\n",
        "            self._gpu_hits += gpu_hits\n"
        "            self._leased = tiers.slot_index.release(self._leased) or _NO_SLOTS\n",
        "tests/stress/test_leases.py",
    ),
    "aggregate-takes-no-lease": Fault(
        "featstore/cache/row_cache.py",
        "            kernels(table, device.to_device(locations))",
        "            self._leased = tiers.slot_index.release(self._leased) or _NO_SLOTS\n"
        "            kernels(table, device.to_device(locations))",
        "tests/stress/test_leases.py",
    ),
    "published-before-filled": Fault(
        "featstore/cache/tiers.py",
        """            self._fill(rows[unfilled], slots[unfilled].astype(np.int64))
            self.slot_index.publish(rows[unfilled], slots[unfilled], used=False)
""",
        """            self.slot_index.publish(rows[unfilled], slots[unfilled], used=False)
            self._fill(rows[unfilled], slots[unfilled].astype(np.int64))
""",
        "tests/storage/test_reader.py -k failed_read",
    ),
    "staging-reused-early": Fault(
        "featstore/storage/source.py",
        "self._device.move_rows(scatter, table, locations[part], staging)",
        "self._device.launch(scatter, table, self._device.to_device(locations[part]), staging)",
        "tests/cache/test_tiers.py -k staging",
    ),
    "sweep-ready-a-turn-early": Fault(
        "featstore/cache/sweep.py",
        "if group.turns.stop <= turns.stop]",
        "if group.turns.stop <= turns.stop + 1]",
        "tests/pipeline/test_lookahead.py",
    ),
    "sweep-keeps-leases": Fault(
        "featstore/cache/sweep.py",
        "self.slots.release(held)",
        "self.slots.release(held[1:])",
        "tests/pipeline/test_lookahead.py",
    ),
    "loader-does-not-wait": Fault(
        "featstore/pipeline/loader.py",
        "prefetcher.wait_for(job.number)",
        "prefetcher.wait_for(job.number - 1)",
        "tests/pipeline/test_lookahead.py",
    ),
    "flush-does-not-sync": Fault(
        "featstore/storage/files.py",
        "self._written = True",
        "pass",
        "tests/stress/test_durability.py",
    ),
    "id-past-the-end": Fault(
        "featstore/ids.py",
        "largest < np.uint64(stop)",
        "largest <= np.uint64(stop)",
        "tests/test_feature.py -k out_of_range",
    ),
    "leased-slot-recycled": Fault(
        f"{KERNELS}/slots/numba_kernel.py",
        "if entries[slot].leases:",
        "if entries[slot].leases > 1:",
        "tests/cache/test_tiers.py",
    ),
    "evicted-row-stays-indexed": Fault(
        f"{KERNELS}/slots/numba_kernel.py",
        "if scores[slots[i]] != FREE:",
        "if scores[slots[i]] > UNUSED:",
        "tests/stress/test_leases.py",
    ),
    "segment-starts-a-row-late": Fault(
        f"{KERNELS}/gather/numba_kernel.py",
        "entries[segment + half] - 1 - row",
        "entries[segment + half] - row",
        "tests/kernels/test_gather.py",
    ),
    "last-neighbour-never-drawn": Fault(
        f"{KERNELS}/sample/numba_kernel.py",
        "random_below(stream, j, degree)",
        "random_below(stream, j, max(degree - 1, 1))",
        "tests/sampling/test_distribution.py",
    ),
}


def plant(fault, text):
    assert text.count(fault.right) == 1, f"{fault.file} must have {fault.right!r} once"
    return text.replace(fault.right, fault.wrong)


def first_failure(copy, *tests):
    done = subprocess.run(
        [sys.executable, "-B", "-m", "pytest", "-qx", "--timeout=120", *tests],
        cwd=copy,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(copy), str(copy / "kernels")])},
        capture_output=True,
        text=True,
    )
    if done.returncode < 0:
        return CRASH
    assert done.returncode in (0, TESTS_FAILED), done.stdout + done.stderr
    failure = re.search(r"^(?:FAILED|ERROR) (tests/.*?)(?: - .*)?$", done.stdout, re.MULTILINE)
    return failure[1] if done.returncode else None


def catcher(fault, copy):
    """The test that fails with the fault and passes without, or None."""
    file = copy / fault.file
    original = shutil.copy2(file, copy / "original")  # With its time, which Numba's cache goes by.
    file.write_text(plant(fault, file.read_text()))
    failure = first_failure(copy, *fault.tests.split())
    shutil.copy2(original, file)
    if failure:
        control = first_failure(copy, *(fault.tests.split() if failure == CRASH else [failure]))
        assert control is None, f"{control} fails even without a fault"
    return failure


def main(names):
    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for part in ("featstore", "kernels", "tests"):
            shutil.copytree(ROOT / part, copy / part, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        for name in names or FAULTS:
            failure = catcher(FAULTS[name], copy)
            survivors += failure is None
            print(f"{name}: {failure or 'SURVIVED'}", flush=True)
    return survivors


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
