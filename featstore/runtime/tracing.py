"""Keeps kernels, which work on raw addresses, away from torch's tracers and fake tensors.

A tracer cannot see what a kernel does, so it would record empty tensors in place of rows. A fake
tensor has no memory, so a kernel would crash on it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils import _python_dispatch as dispatch

Function = TypeVar("Function", bound=Callable[..., Any])

_TRACING_MODES = {"FakeTensorMode", "FunctionalTensorMode", "ProxyTorchDispatchMode"}
_count_modes = torch._C._len_torch_dispatch_stack
_is_transformed = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing
_is_on, _PRE_DISPATCH = (
    torch._C._dispatch_tls_is_dispatch_key_included,
    torch._C.DispatchKey.PreDispatch,
)
_is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None) or (
    torch._utils.is_compiling  # Before torch 2.3.
)


def untraced(function: Function) -> Function:
    """Has `function` run on real tensors, or raise where that would give a wrong result.

    `torch.compile` runs it between graphs. Modes that only observe, such as a FLOP counter, do not
    see into it. Tracers, `torch.func` and fake tensors are refused.
    """

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if _is_compiling():
            return torch.compiler.disable(call)(*args, **options)
        if not _is_intercepted():
            return function(*args, **options)
        refuse_tracers()
        with dispatch._disable_current_modes():
            return function(*args, **options)

    return cast(Function, call)


def refuse_tracers() -> None:
    """Raises `RuntimeError` under anything that `untraced` refuses."""
    if not _is_compiling() and _is_intercepted() and (tracer := _tracer()):
        raise RuntimeError(
            f"featstore cannot run under {tracer}: its kernels need real memory, and a trace "
            "would miss them. Sample and read first, and pass the results in as arguments"
        )


def check_has_memory(tensor: Tensor, name: str) -> None:
    """Refuses a fake or functional tensor that has outlived its mode, and other such wrappers."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or tensor.is_meta or torch._is_functional_tensor(tensor):
        raise TypeError(f"{name} must be a plain tensor, but this one has no memory of its own")


def _is_intercepted() -> bool:
    return bool(_count_modes() or _is_transformed() or _is_jit_tracing() or _is_on(_PRE_DISPATCH))


def _tracer() -> str | None:
    if _is_jit_tracing():
        return "torch.jit.trace"
    if _is_transformed():
        return "torch.func"
    if _is_on(_PRE_DISPATCH):
        return "torch.export"
    modes = dispatch._get_current_dispatch_mode_stack()
    names = (kind.__name__ for mode in modes for kind in type(mode).__mro__)
    return next((name for name in names if name in _TRACING_MODES), None)
