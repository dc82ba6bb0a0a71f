"""A driver for Triton. Its JIT and `CompiledKernel` are real, and the interpreter runs the kernel.

The launcher follows Triton's C one: it takes a tensor, an address or None for a pointer, refuses a
tensor that the card cannot address, and cuts integers to their compiled width. It also refuses
arguments that break what the kernel was specialised for, where a card would run it regardless.
"""

import ast
import contextlib
import functools
import inspect
import itertools
import json
import operator
import os
import random
import tempfile
import threading
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction, driver, interpreter

from featstore_kernels import gather
from featstore_kernels.triton_common import CachedLauncher
from tests.support.cuda.card import Fault, current

interpreter_lock = threading.RLock()  # Triton's interpreter is not thread-safe.
_builder = interpreter.interpreter_builder
_handles, _unloaded = itertools.count(1), set()
_DIVISOR = 16


@contextlib.contextmanager
def shuffled_programs(seed=0):
    """Makes the interpreter run a launch's programs in random order, as a GPU may.

    Yields a list that gains each launch's number of programs.
    """
    assert os.environ.get("TRITON_INTERPRET") == "1", "set TRITON_INTERPRET=1 before importing"
    generator, order, grids = random.Random(seed), [], []
    set_dim, set_idx = _builder.set_grid_dim, _builder.set_grid_idx

    def start_launch(x, y, z):
        order[:] = generator.sample(range(x), x)
        grids.append(x)
        set_dim(x, y, z)

    with (
        interpreter_lock,
        mock.patch.object(_builder, "set_grid_dim", start_launch),
        mock.patch.object(_builder, "set_grid_idx", lambda x, y, z: set_idx(order[x], y, z)),
    ):
        yield grids


class _Jit(JITFunction):
    """The real JIT for one of the interpreter's kernels. Only the machine code is left out."""

    compile = property(lambda self: _compile, lambda self, real: None)

    def __init__(self, interpreted):
        super().__init__(interpreted.fn, **_options_of(interpreted))
        rewrite = getattr(type(interpreted), "rewrite", operator.attrgetter("fn"))
        self.interpretable = functools.partial(rewrite, interpreted)


def _options_of(interpreted):
    """What `triton.jit` was given. Triton 3.0's interpreter drops it, so the source must tell."""
    if hasattr(interpreted, "kwargs"):
        return interpreted.kwargs
    (decorator,) = ast.parse(inspect.getsource(interpreted.fn)).body[0].decorator_list
    scope = interpreted.fn.__globals__
    return {given.arg: eval(ast.unparse(given.value), scope) for given in decorator.keywords}


def _launcher_of(interpreted):
    """What `gpu_kernel` makes of a function when the interpreter is off."""
    if "launcher" not in vars(interpreted):
        with interpreter_lock:
            vars(interpreted).setdefault("launcher", CachedLauncher(_Jit(interpreted)))
    return interpreted.launcher


def _compile(source, target, options, **ignored):
    current().note("compilations", source.name, None)
    metadata = {**options, "name": source.name, "shared": 0, "target": vars(target)}
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder, name) for name in ("kernel.json", "kernel.cubin")}
        files["kernel.json"].write_text(json.dumps(metadata, default=str))
        files["kernel.cubin"].touch()
        return CompiledKernel(source, files, f"{source.name}-{next(_handles)}")


class Form(NamedTuple):
    """All that Triton's compiler is told of a kernel."""

    module: str
    name: str
    signature: dict
    constants: dict
    hints: object
    num_warps: int


class _Launcher:
    def __init__(self, source, metadata):
        self.jit, self.types, self.name = source.fn, source.signature, source.name
        names, function = self.jit.arg_names, self.jit.fn
        self.form = Form(
            function.__module__,
            function.__name__,
            self.types,
            source.constants,
            source.attrs,
            metadata.num_warps,
        )
        if isinstance(source.attrs, dict):
            self.constants = {names[path[0]]: value for path, value in source.constants.items()}
            self.divisible = {names[path[0]] for path, hints in source.attrs.items() if hints}
        else:  # Before Triton 3.3.
            self.constants = source.constants
            self.divisible = {names[number] for number in source.attrs.divisible_by_16}

    def __call__(self, x, y, z, stream, function, packed, described, enter, leave, *args):
        if len(args) != len(self.types):
            raise TypeError(f"{self.name} takes {len(self.types)} arguments, not {len(args)}")
        card, given = current(), zip(self.types, args, strict=True)
        values = self.constants | {name: self._convert(card, name, value) for name, value in given}
        if not x * y * z:
            return
        queue = card.queues[stream] if stream >= card.devices else card.queues[card.thread.device]
        if not queue.device == function.device == card.thread.device:
            raise RuntimeError("Triton Error [CUDA]: invalid resource handle")
        if x >= 2**31 or max(y, z) > 65535:
            raise RuntimeError("Triton Error [CUDA]: invalid argument")

        def run():
            if function.number in _unloaded:
                raise Fault(f"{self.name} was unloaded while it was queued")
            with shuffled_programs(card.random.random()), _checked_accesses(card, self.name):
                self._interpret((x, y, z), values)

        card.note("kernels", self.name, queue)
        card.forms[function.number] = self.form
        card.grids.append(x * y * z)
        card.submit(queue, run)

    def _convert(self, card, name, value):
        if name in self.constants:
            compiled = self.constants[name]
            if not (value is compiled or value == compiled):
                raise Fault(f"{self.name} was compiled for {name}={compiled}, and given {value}")
            is_constexpr = self.jit.params[self.jit.arg_names.index(name)].is_constexpr
            return compiled if is_constexpr else interpreter._implicit_cvt(compiled)
        kind = self.types[name]
        if kind.startswith(("fp", "bf")):
            return float(value)
        number = self._address(card, name, value) if kind[0] == "*" else operator.index(value)
        if name in self.divisible and number % _DIVISOR:
            raise Fault(f"{self.name} was compiled for a {name} that {_DIVISOR} divides")
        dtype = _type_named(kind)
        carrier = np.uint64 if kind[0] == "*" else interpreter._get_np_dtype(dtype)
        data = np.array([number % 2**64], np.uint64).astype(carrier)
        if int(data[0]) != number:
            raise Fault(f"{self.name} was compiled for {name} as {kind}, and given {number}")
        return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)

    def _address(self, card, name, value):
        if value is None or isinstance(value, int):
            return value or 0
        address, compiled = value.data_ptr(), _type_named(self.types[name]).element_ty
        if max(compiled.primitive_bitwidth // 8, 1) != value.dtype.itemsize:
            raise Fault(f"{self.name} was compiled for {name} as {compiled}, not {value.dtype}")
        if not address:
            return address
        if (span := card.range_at(address)) is None:
            raise ValueError(
                f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)"
            )
        return address + span.offset

    def _interpret(self, grid, values):
        executor = interpreter.GridExecutor(self.jit.interpretable(), self.jit.arg_names, grid)
        executor(**values)


@functools.cache
def _type_named(name):
    takes_context = tl.str_to_ty.__code__.co_argcount > 1
    return tl.str_to_ty(name, *[None] * takes_context)


@contextlib.contextmanager
def _checked_accesses(card, kernel):
    """Has each load, store and atomic go through the card's map of memory."""

    def translate(pointers, mask=None):
        addresses = pointers.data
        wanted = np.broadcast_to(True if mask is None else mask.data, addresses.shape).astype(bool)
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        left, translated = addresses[wanted], addresses.copy()
        if (left % np.uint64(size)).any():
            raise Fault(f"{kernel} used a misaligned address")
        while len(left):
            first = int(left.min())
            span = card.range_at(first)
            if span is None or span.offset:
                span = card.range_at(first - card.host_offset)
                span = span if span and span.offset else None
            if span is None or first + size > span.stop + span.offset:
                raise Fault(f"{kernel} used an illegal address: neither the card's nor page-locked")
            if span.problem:
                raise Fault(f"{kernel} used memory that it may not: {span.problem}")
            last = span.stop + span.offset - size
            if span.offset:
                translated[(addresses >= first) & (addresses <= last)] -= np.uint64(span.offset)
            left = left[left > last]
        return interpreter.TensorHandle(translated, pointers.dtype)

    def checked(name, pointers_at, mask_at):
        access = getattr(_builder, name)

        def check(*args):
            pointers = translate(args[pointers_at], args[mask_at] if mask_at else None)
            return access(*args[:pointers_at], pointers, *args[pointers_at + 1 :])

        return {name: check}

    with mock.patch.multiple(
        _builder,
        **checked("create_masked_load", 0, 1),
        **checked("create_masked_store", 0, 2),
        **checked("create_atomic_cas", 0, None),
        **checked("create_atomic_rmw", 1, 3),
    ):
        yield


class _Driver:
    """Stays active once it is set, since a kernel may be unloaded at any later time."""

    launcher_cls = _Launcher

    @property
    def utils(self):
        return self

    def get_current_device(self):
        return torch.cuda.current_device()

    def get_current_stream(self, device):
        return current().current_queue(device).number

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": 227 << 10, "multiprocessor_count": 132}

    def load_binary(self, name, binary, shared, device):
        handle = types.SimpleNamespace(number=next(_handles), device=device)
        has_thread_limit = "n_max_threads" in CompiledKernel._init_handles.__code__.co_names
        return handle, handle, 32, 0, *[1024] * has_thread_limit

    def unload_module(self, module):
        _unloaded.add(module.number)


def cpu_kernels_checked():
    """The CPU's gather could read the simulated card's memory, and would crash on a real one's."""

    def move(table, *args, unchecked=gather._move):
        tensors = [part for part in (*table.segments, *args) if isinstance(part, torch.Tensor)]
        if table.backend == "numba" and any(part.is_cuda and part.numel() for part in tensors):
            raise Fault("the CPU's kernel was given the card's memory")
        unchecked(table, *args)

    return mock.patch.object(gather, "_move", move)


@contextlib.contextmanager
def installed():
    def attribute(interpreted):
        return _launcher_of(interpreted).__getitem__

    driver.set_active(_Driver())
    with mock.patch.object(interpreter.InterpretedFunction, "__getitem__", property(attribute)):
        yield
