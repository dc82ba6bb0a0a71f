"""The cached launcher gives the driver just what Triton's own dispatch would, and takes no lock."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.processes import run_python

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = pytest.mark.slow


def fill(out, count, value, TILE: tl.constexpr, STEP: tl.constexpr = 1):
    place = tl.arange(0, TILE) * STEP
    tl.store(out + place, value, mask=place < count)


class Driver:
    """Loads nothing, and notes each launch's code, grid, stream and arguments."""

    def __init__(self):
        self.launches, self.card, self.stream = [], 0, 0
        self.utils = SimpleNamespace(
            get_device_properties=lambda card: {"max_shared_mem": 1 << 16},
            load_binary=self.load_binary,
            unload_module=lambda module: None,
        )

    def load_binary(self, *details):
        most_threads = [1024] if tuple(map(int, triton.__version__.split(".")[:2])) > (3, 3) else []
        return object(), object(), 0, 0, *most_threads

    def launcher_cls(self, source, metadata):
        def launch(*args):
            given = [id(arg) if torch.is_tensor(arg) else arg for arg in args[9:]]
            self.launches.append((*args[:6], *given))

        return launch

    def get_current_device(self):
        return self.card

    def get_current_stream(self, card):
        return self.stream

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", 90, 32)


def compare_with_dispatch():
    from featstore_kernels import triton_common

    triton.runtime.driver.set_active(driver := Driver())
    launcher, out = triton_common.gpu_kernel(["value"])(fill), torch.zeros(9)
    cases = [(out, 5, 3), (out, 1, 3), (out, 32, 3), (out, 2**31 + 5, 3), (out, 5, 2**40)]
    cases += [(out[1:], 5, 3), (out.int(), 5, 3), (out, 5, 0.5), (out, 7, 16), (out, 7, 1)]
    for driver.card, tile, some in [(0, 16, cases), (0, 32, cases[:1]), (1, 16, cases[:1])]:
        for driver.stream, args in enumerate(some):
            for kernel in (launcher, launcher, launcher.kernel):
                kernel[(3,)](*args, TILE=tile, num_warps=2)
            assert len(set(driver.launches[-3:])) == 1, driver.launches[-3:]

    with triton_common._compiling, mock.patch.object(launcher.kernel, "run", None):
        options = {"TILE": 16, "num_warps": 2}
        other = threading.Thread(target=launcher[(4,)], args=(out, 9, 9), kwargs=options)
        other.start()
        other.join()
    assert driver.launches[-1][0] == 4


def race_to_compile():
    from featstore_kernels.triton_common import gpu_kernel

    triton.runtime.driver.set_active(driver := Driver())
    launch = gpu_kernel()(fill)[(1,)]
    arguments = {"args": (torch.zeros(9), 5, 3), "kwargs": {"TILE": 16}}
    threads = [threading.Thread(target=launch, **arguments) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert (len(driver.launches), len(set(driver.launches))) == (4, 1)


def test_forms_are_tritons_and_threads_share_one_copy_of_each():
    code = "from tests.kernels.test_launcher import *; compare_with_dispatch(); race_to_compile()"
    run_python(code, TRITON_INTERPRET=None)
