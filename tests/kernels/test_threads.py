from __future__ import annotations

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from featstore_kernels import threads
from featstore_kernels.threads import Float32Pointer, Int64Pointer, Team, TeamKernel, claim_next


def test_a_helper_that_could_not_start_never_runs_later():
    calls = []
    with ThreadPoolExecutor(2) as pool, mock.patch.object(threads, "_helpers", return_value=pool):
        with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError):
            threads.run_together(lambda: calls.append("first"), 2)
        pool.submit(time.sleep, 0).result()
    assert calls == ["first"]


@TeamKernel
def add_multiples(team: Team, out: Int64Pointer, values: Float32Pointer, count: int, factor: int):
    i = claim_next(team, 1)
    while i < count:
        out[i] += int(values[i]) * factor
        i = claim_next(team, 1)


@pytest.mark.parametrize("most_threads", [0, 1, 2, 99])
def test_a_team_gets_its_arguments_and_does_each_item_once(most_threads):
    out, values = torch.zeros(5000, dtype=torch.int64), torch.arange(5000.0)
    add_multiples(most_threads, out.data_ptr(), values.data_ptr(), len(out), -(2**40))
    assert torch.equal(out, values.long() * -(2**40))
