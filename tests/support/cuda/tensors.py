"""Tensors on the card. To torch's C++ code they are on the CPU, in memory that `Card` lends.

To Python they are CUDA tensors. A dispatch mode queues each operation on the current stream, with
the addresses of its tensors alone, so that queued work keeps nothing alive.
"""

import contextlib
import threading
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _python_dispatch as dispatch
from torch.utils._pytree import tree_flatten, tree_map

from featstore.runtime import tracing
from tests.support.cuda.card import Fault, current, storage_at
from tests.support.cuda.runtime import index_of, patch_all

aten, _Base = torch.ops.aten, Tensor.__base__
_CPU = torch.device("cpu")
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_ONLY_METADATA = {"_unsafe_view", "set_", "is_set_to", "is_same_size", "sym_size", "sym_stride"}
_SPARSE = {"_sparse_coo_tensor_with_dims_and_tensors"}


def _is_wrapper(tensor):
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _block(tensor):
    if _is_wrapper(tensor) or not torch._C._has_storage(tensor):
        return None
    return current().block_at(tensor.untyped_storage().data_ptr())


def device_of(tensor):
    """The index of the card that has a tensor, or None."""
    if _is_wrapper(tensor):
        return tensor.__dict__.get("_card")
    if tensor.is_sparse:
        with torch._C._DisableTorchDispatch():
            tensor = tensor._values()
    block = _block(tensor)
    return block and block.device


def _extent(tensor):
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _on(storage, like):
    with torch._C._DisableTorchDispatch():
        return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())


def _allocate(like, device):
    return _on(current().allocate(_extent(like), device), like)


class _Address:
    """A tensor as queued work knows it."""

    def __init__(self, tensor):
        self.start, self.size = tensor.data_ptr(), _extent(tensor)
        self.dtype, self.shape, self._stride = tensor.dtype, tensor.shape, tensor.stride()
        self.range = current().range_at(self.start) if self.size else None
        if self.range and self.start + self.size > self.range.stop:
            raise RuntimeError("CUDA error: invalid argument: a copy spans a registration's end")

    def stride(self):
        return self._stride

    def open(self, name):
        if not self.size:
            return torch.empty(self.shape, dtype=self.dtype)
        if self.range.problem:
            raise Fault(f"{name} used memory that it may not: {self.range.problem}")
        return _on(storage_at(self.start, self.size), self)


def _queue(queue, name, function, *args):
    """Queues `function(*args)`. Pageable tensors are copied now, as CUDA stages them."""

    def detach(value):
        if not isinstance(value, Tensor):
            return value
        address = _Address(value)
        return address if address.range or not address.size else value.clone()

    def run():
        function(*tree_map(lambda v: v.open(name) if isinstance(v, _Address) else v, detached))

    detached = tree_map(detach, args)
    current().submit(queue, run)


def _note_launch(name, queue):
    card = current()
    error, card.thread.last_error = card.thread.last_error, 0
    if error:
        raise RuntimeError(f"CUDA error {error}, which an earlier call left behind")
    card.note("torch ops", name, queue)


def _copy(target, source, non_blocking=False):
    card, to, origin = current(), device_of(target), device_of(source)
    if not target.numel():
        return target
    queue = card.current_queue(to if origin is None else origin)
    if to is not None and origin is not None:
        _note_launch("copy_", queue)
        _queue(queue, "a copy", Tensor.copy_, target, source)
        return target

    # Across the bus, torch converts and packs the host's side in a pageable temporary.
    host, there = (source, target) if origin is None else (target, source)
    is_dense = host.is_contiguous() or host.stride() == there.stride()
    is_direct = is_dense and (host.dtype, host.shape) == (there.dtype, there.shape)
    is_locked = is_direct and _Address(host).range is not None
    if not there.is_contiguous():
        _note_launch("copy_", queue)
    nbytes = target.numel() * there.element_size()
    card.note("uploads" if origin is None else "downloads", "copy_", queue, nbytes)
    if not is_locked:
        card.note("pageable copies", "copy_", queue, nbytes)
    elif block := _block(host):
        block.other_users.add(queue)  # Torch keeps a block of its own pool until the copy is done.
    if origin is None:
        _queue(queue, "an upload", Tensor.copy_, target, source if is_locked else source.clone())
    elif is_locked:
        _queue(queue, "a download", Tensor.copy_, target, source)
    else:
        _queue(queue, "a download", target.detach().copy_, source)
    if not non_blocking or not (is_locked or origin is None):
        card.wait(queue.mark(), "a blocking copy")
    return target


class _Placement(threading.local):
    """Where the result of a call goes, which C++ cannot be told: it knows only the CPU."""

    wanted = None
    in_backward = None


class _Target(NamedTuple):
    device: int | None
    is_pinned: bool = False


_placement = _Placement()


@contextlib.contextmanager
def _placed(target):
    _placement.wanted = target
    try:
        yield
    finally:
        _placement.wanted = None


def _target_of(name, options, on_card):
    """Takes the device out of a call's options, and returns where its result belongs."""
    device, is_pinned = options.get("device"), options.pop("pin_memory", None)
    if device is not None and device.type == "cuda":
        options["device"] = _CPU
        return _Target(index_of(device))
    if name == "_to_copy" and _placement.wanted:
        return _placement.wanted
    if torch._C._current_graph_task_id() >= 0:
        # Autograd's formulas ask for the device of their inputs, and believe it to be the CPU.
        if on_card:
            _placement.in_backward = on_card[0]
        return _Target(on_card[0] if on_card else _placement.in_backward if device else None)
    _placement.in_backward = None
    is_asked_for_host = device is not None and name != "_to_copy"
    return _Target(on_card[0] if on_card and not is_asked_for_host else None, bool(is_pinned))


class _Mode(dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Otherwise the first operation imports the compiler.

    def __torch_dispatch__(self, function, types, args=(), options=None):
        options, name = dict(options or {}), function.overloadpacket.__name__
        tensors = [value for value in tree_flatten((args, options))[0] if isinstance(value, Tensor)]
        if any(map(_is_wrapper, tensors)):
            return NotImplemented
        if current() is None:
            return function(*args, **options)
        if function.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with _pushed():  # Inference mode leaves these whole.
                return function.decompose(*args, **options)
        if function.is_view or name in _ONLY_METADATA or torch.Tag.inplace_view in function.tags:
            return function(*args, **options)
        on_card = [index for index in map(device_of, tensors) if index is not None]
        target = _target_of(name, options, on_card)
        if not on_card and target == _Target(None):
            return function(*args, **options)
        if name == "copy_":
            return _copy(*args, **options)
        if name == "_to_copy" and not args[0].is_sparse:
            return _to_copy(args[0], target, options)
        if target.device is None or name in _ALLOCATIONS:
            like = function(*args, **options)
            if target == _Target(None):
                return like
            made = _allocate(like, target.device)
            return made if name in _ALLOCATIONS else made.copy_(like)
        return _operate(function, name, args, options, tensors, target.device)


def _to_copy(source, target, options):
    non_blocking = options.pop("non_blocking", False)
    like = aten.empty_like(source, **options)
    is_pageable = target.device is None and not (non_blocking or target.is_pinned)
    copy = like if is_pageable else _allocate(like, target.device)
    if target.device is None and device_of(source) is None:
        return copy.copy_(source)
    return _copy(copy, source, non_blocking)


def _operate(function, name, args, options, tensors, device):
    card = current()
    queue = card.current_queue(device)
    for tensor in tensors:
        if device_of(tensor) == device or not (tensor.dim() or device_of(tensor) is not None):
            continue
        if name not in _INDEXING or not any(tensor is index for index in args[1]):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        card.note("uploads", name, queue, tensor.nbytes)
        card.wait(queue.mark(), f"the indices of {name}")

    if name in _INDEXING:
        reads_values = any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        reads_values = bool(tags & set(function.tags)) and options.get("output_size") is None
    if name == "_local_scalar_dense":
        card.note("downloads", name, queue, args[0].element_size())
    elif name not in _SPARSE and (not tensors or any(tensor.numel() for tensor in tensors)):
        _note_launch(name, queue)
    if reads_values:
        card.wait(queue.mark(), name)
    # Random numbers come from the CPU's generator, so they must be drawn in the program's order.
    is_random = torch.Tag.nondeterministic_seeded in function.tags
    if not (reads_values or is_random or name in _SPARSE or any(t.is_sparse for t in tensors)):
        with contextlib.suppress(_CannotRehearse):
            return _defer(function, name, args, options, queue)
    with card.lock:
        card.reach(queue.mark())
        for tensor in tensors:
            if not tensor.is_sparse and device_of(tensor) is not None:
                _Address(tensor).open(name)
        return tree_map(lambda v: _adopt(v, tensors, device), function(*args, **options))


def _adopt(value, given, device):
    if not isinstance(value, Tensor) or any(value is tensor for tensor in given):
        return value
    if value.is_sparse:
        parts = (_adopt(part, (), device) for part in (value._indices(), value._values()))
        adopted = torch.sparse_coo_tensor(*parts, value.shape, check_invariants=False)
        return adopted._coalesced_(value.is_coalesced())
    return _allocate(value, device).copy_(value)


class _CannotRehearse(Exception):
    pass


def _defer(function, name, args, options, queue):
    """Learns the shapes of the results from a run on zeros, and queues the real run."""
    originals = {}

    def zeros(value):
        if not isinstance(value, Tensor) or device_of(value) is None:
            return value
        untouched = np.zeros(_extent(value) + 1, np.uint8)  # A huge table's pages cost nothing.
        stand_in = _on(torch.from_numpy(untouched).untyped_storage(), value)
        originals[id(stand_in)] = value
        return stand_in

    def run(args, options, results):
        made = tree_flatten(function(*args, **options))[0]
        for result, values in zip(results, made, strict=True):
            if result is not None:
                result.copy_(values)

    def allocate(value):
        is_new = isinstance(value, Tensor) and id(value) not in originals
        fresh.append(_allocate(value, queue.device) if is_new else None)
        return fresh[-1] if is_new else originals.get(id(value), value)

    rehearsal_args, rehearsal_options = tree_map(zeros, (args, options))
    try:
        rehearsed = function(*rehearsal_args, **rehearsal_options)
    except (RuntimeError, IndexError):
        raise _CannotRehearse from None
    fresh = []
    results = tree_map(allocate, rehearsed)
    _queue(queue, name, run, args, options, fresh)
    return results


@contextlib.contextmanager
def _pushed():
    dispatch._push_mode(_Mode())
    try:
        yield
    finally:
        dispatch._pop_mode()


def _attribute(name, on_card):
    def attribute(tensor):
        index = current() and device_of(tensor)
        return getattr(_Base, name).__get__(tensor) if index is None else on_card(index)

    return property(attribute)


def _to(tensor, *args, copy=False, **options):
    if _is_wrapper(tensor):
        return _Base.to(tensor, *args, copy=copy, **options)
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    if args and isinstance(args[0], int):
        args = torch.device("cuda", args[0]), *args[1:]
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **options)
    here = there = device_of(tensor)
    if device is not None:
        there = index_of(device) if device.type == "cuda" else None
        device = _CPU if device.type == "cuda" else device
    with _placed(_Target(there)):
        layout = {} if layout is None else {"memory_format": layout}
        return _Base.to(tensor, device, dtype, non_blocking, copy=copy or here != there, **layout)


def _pin_memory(tensor):
    if device_of(tensor) is not None:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    with _placed(_Target(None, True)):
        return tensor if tensor.is_pinned() else _Base.to(tensor, copy=True)


def _is_pinned(tensor):
    # As in ATen, this asks about the first byte of the storage, whatever the view.
    span = current().range_at(tensor.untyped_storage().data_ptr())
    return span is not None and span.device is None


def _numpy(tensor, force=False):
    if device_of(tensor) is None:
        return _Base.numpy(tensor, force=force)
    if not force:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy")
    return _Base.numpy(tensor.cpu(), force=True)


def _record_stream(tensor, stream):
    if device_of(tensor) is None:
        raise NotImplementedError("Could not run 'aten::record_stream' with a CPU tensor")
    _block(tensor).other_users.add(stream.queue)


def _from_data(make):
    """`torch.tensor` and its like, which build on the host and then make a blocking copy."""

    def from_data(data, *args, device=None, pin_memory=False, requires_grad=False, **options):
        if device is None and isinstance(data, Tensor):
            device = data.device
        is_for_card = device is not None and torch.device(device).type == "cuda"
        if isinstance(data, Tensor) and not is_for_card:
            data = data.to(device)
        made = make(data, *args, device=None if is_for_card else device, **options)
        made = made.to(device) if is_for_card else made.pin_memory() if pin_memory else made
        return made.requires_grad_() if requires_grad else made

    return from_data


def _new_tensor(tensor, data, dtype=None, device=None):
    return torch.tensor(data, dtype=dtype or tensor.dtype, device=device or tensor.device)


def _make_wrapper_subclass(kind, *args, device=None, **options):
    is_for_card = device is not None and torch.device(device).type == "cuda"
    made = _Base._make_wrapper_subclass(
        kind, *args, device=_CPU if is_for_card else device, **options
    )
    made.__dict__["_card"] = index_of(device) if is_for_card else None
    return made


@contextlib.contextmanager
def installed():
    def start_thread(thread, start=threading.Thread._bootstrap_inner):
        with _pushed():
            start(thread)

    @contextlib.contextmanager
    def disable_other_modes(disable=dispatch._disable_current_modes):
        with disable(), _pushed():
            yield

    with contextlib.ExitStack() as stack:
        patch_all(
            stack,
            Tensor,
            device=_attribute("device", lambda index: torch.device("cuda", index)),
            is_cuda=_attribute("is_cuda", lambda index: True),
            is_cpu=_attribute("is_cpu", lambda index: False),
            to=_to,
            cpu=lambda tensor, **options: _to(tensor, "cpu", **options),
            cuda=lambda tensor, device=None, **options: _to(tensor, index_of(device), **options),
            get_device=lambda tensor: -1 if tensor.is_cpu else device_of(tensor),
            tolist=lambda tensor: _Base.tolist(tensor.cpu()),
            numpy=_numpy,
            new_tensor=_new_tensor,
            pin_memory=_pin_memory,
            is_pinned=_is_pinned,
            record_stream=_record_stream,
            _make_wrapper_subclass=staticmethod(_make_wrapper_subclass),
        )
        patch_all(
            stack, torch, tensor=_from_data(torch.tensor), as_tensor=_from_data(torch.as_tensor)
        )
        # Modes belong to a thread. Ours stands for the card, so nobody may notice or disable it.
        patch_all(stack, threading.Thread, _bootstrap_inner=start_thread)
        patch_all(stack, dispatch, _disable_current_modes=disable_other_modes)
        patch_all(stack, tracing, _count_modes=lambda: torch._C._len_torch_dispatch_stack() > 1)
        stack.enter_context(_pushed())
        yield
