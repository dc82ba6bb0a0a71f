import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from featstore_kernels import threads


def test_a_helper_that_could_not_start_never_runs_later():
    calls = []
    with ThreadPoolExecutor(2) as pool, mock.patch.object(threads, "_helpers", return_value=pool):
        with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError):
            threads.run_together(lambda: calls.append("first"), 2)
        pool.submit(time.sleep, 0).result()
    assert calls == ["first"]
