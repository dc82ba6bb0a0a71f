"""Tensors that hand out an embedding's rows or gradients, without holding them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

_ALIASES = {"data", "detach", "detach_"}


class StandIn(Tensor):
    """A float32 tensor with no memory. Torch's functions work on what `resolve` returns instead."""

    known: ClassVar[set[str]] = {
        *("dtype", "device", "layout", "is_cpu", "is_cuda", "is_meta", "is_sparse"),
        *("requires_grad", "requires_grad_", "grad_fn", "is_floating_point", "element_size"),
    }
    """The attributes and methods that need no values."""

    @classmethod
    def blank(cls, shape: tuple[int, ...], device: torch.device) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=device)

    def resolve(self, operation: str) -> Tensor:
        """The real tensor, for the torch function with this name to work on."""
        raise NotImplementedError

    def overwrite(self, values: Tensor) -> None:
        """For an assignment. Kernels rely on the real tensor's layout, so only values are taken."""
        if (real := self.resolve("assignment")).shape != values.shape:
            raise RuntimeError(
                f"{self!r} has shape {tuple(real.shape)}, and cannot be replaced by a tensor of "
                f"shape {tuple(values.shape)}; change it in place instead"
            )
        real.copy_(values.detach())

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), options: Any = None
    ) -> Any:
        is_attribute = function.__name__ in ("__get__", "__set__")
        name = function.__self__.__name__ if is_attribute else function.__name__
        if (function.__name__, name) == ("__set__", "data"):
            return args[0].overwrite(args[1])
        if name in _ALIASES:
            return args[0]
        if name in cls.known:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **options or {})
        return cls.call(name, function, args, options or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), options: Any = None
    ) -> Any:
        """For calls from torch's C++, which pass `__torch_function__` by."""
        return cls.call(function.__name__, function, args, options or {})

    @classmethod
    def call(cls, name: str, function: Callable[..., Any], args: Any, options: Any) -> Any:
        given, structure = tree_flatten((args, options))
        # Aliases, so that an operation such as `resize_` leaves the real tensors' layouts alone.
        real = [
            value.resolve(name).detach() if isinstance(value, StandIn) else value for value in given
        ]
        args, options = tree_unflatten(real, structure)
        result = function(*args, **options)
        # An operation in place returns its own argument, as in `x.grad *= 2`.
        return given[0] if name.endswith("_") and result is real[0] else result
