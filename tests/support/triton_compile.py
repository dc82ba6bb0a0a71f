"""Compiles Triton kernels for real cards, with no card, just as their launchers specialise them.

Give `compile_launches` a module-level function that calls a launcher on CPU tensors. It runs in
another process, since a process that has the interpreter on cannot compile.
"""

import dataclasses
import importlib
import json
import pickle
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from tests.support.processes import run_python

_RELEASE = tuple(map(int, pytest.importorskip("triton").__version__.split(".")[:2]))
ARCHITECTURES = (80, 90, 100) if _RELEASE >= (3, 3) else (80, 90)


@dataclasses.dataclass
class Compiled:
    key: str
    """Equal for launches that share machine code."""
    ptx: str
    resources: str

    def access_bytes(self, operation):
        """The size of each global "ld" or "st" in the code."""
        pattern = rf"\b{operation}\.global\S*?(?:\.v(\d))?\.[bsuf](\d+)\s"
        return [int(lanes or 1) * int(bits) // 8 for lanes, bits in re.findall(pattern, self.ptx)]

    @property
    def atomics(self):
        """The operations of those on global memory, such as "add"."""
        return set(re.findall(r"\b(?:atom|red)\.\S*?global\S*?\.(\w+)\.[bsuf]\d+\s", self.ptx))

    @property
    def spilled_bytes(self):
        return sum(
            int(re.search(rf"{kind}:(\d+)", self.resources)[1]) for kind in ("STACK", "LOCAL")
        )


def compile_launches(launch, cases):
    """Maps each `(architecture, *arguments)` in `cases` to what `launch(*arguments)` compiles."""
    job = json.dumps([launch.__code__.co_filename, launch.__name__, cases])
    code = f"from {__name__} import _serve; _serve()"
    results = json.loads(run_python(code, stdin=job, TRITON_INTERPRET=None).splitlines()[-1])
    return {
        case: [Compiled(*kernel) for kernel in kernels]
        for case, kernels in zip(cases, results, strict=True)
    }


def compile_forms(forms, architecture):
    """Compiles the kernels that ran on the stand-in for CUDA, just as they were specialised."""
    code = f"from {__name__} import _serve_forms; _serve_forms({architecture})"
    job = pickle.dumps(list(map(tuple, forms))).hex()
    results = json.loads(run_python(code, stdin=job, TRITON_INTERPRET=None).splitlines()[-1])
    return [Compiled(*kernel) for kernel in results]


def _serve_forms(architecture):
    from triton.compiler import ASTSource, compile

    results, target = [], _Driver(architecture).get_current_target()
    for module, name, *specialization, warps in pickle.loads(bytes.fromhex(sys.stdin.read())):
        source = ASTSource(getattr(importlib.import_module(module), name).kernel, *specialization)
        results.append(_described(compile(source, target, {"num_warps": warps})))
    print(json.dumps(results))


def _described(kernel):
    return kernel.hash, kernel.asm["ptx"], _resources(kernel.asm["cubin"])


class _Driver:
    """Each architecture is a device of its own, because Triton keeps one target per device."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.architecture, 32)


def _serve():
    from triton.runtime import JITFunction, driver

    path, name, cases = json.load(sys.stdin)
    launch, run, results = runpy.run_path(path)[name], JITFunction.run, []

    def compile_only(self, *args, **options):
        kernel = run(self, *args, **{**options, "warmup": True})
        results[-1].append(_described(kernel))

    with mock.patch.object(JITFunction, "run", compile_only):
        for architecture, *arguments in cases:
            driver.set_active(_Driver(architecture))
            results.append([])
            launch(*arguments)
    print(json.dumps(results))


def _resources(cubin):
    import triton

    tool = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([tool, "--dump-resource-usage", file.name], text=True)
