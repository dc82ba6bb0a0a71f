"""A tensor with no memory of its own, which fetches its values when an operation needs them.

Torch expects a module's weight and gradient to be tensors. An embedding's may be on disk or on
other ranks, so it gives torch a proxy instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

_ALIASES = {"data", "detach", "detach_"}


class TensorProxy(Tensor):
    """A float32 tensor for which torch's functions run on what `materialize` returns."""

    without_values: ClassVar[set[str]] = {
        *("dtype", "device", "layout", "is_cpu", "is_cuda", "is_meta", "is_sparse"),
        *("requires_grad", "requires_grad_", "grad_fn", "is_floating_point", "element_size"),
    }
    """The attributes and methods that the proxy answers itself, as they need no values."""

    @classmethod
    def create(cls, shape: tuple[int, ...], device: torch.device) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=device)

    def materialize(self, operation: str) -> Tensor:
        """Returns the real tensor, for the torch function named `operation` to work on."""
        raise NotImplementedError

    def overwrite(self, values: Tensor) -> None:
        """Handles an assignment by copying, as kernels rely on the real tensor's layout."""
        if (real := self.materialize("assignment")).shape != values.shape:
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
        if name in cls.without_values:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **options or {})
        return cls.call(name, function, args, options or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), options: Any = None
    ) -> Any:
        """Handles calls from torch's C++ code, which do not go through `__torch_function__`."""
        return cls.call(function.__name__, function, args, options or {})

    @classmethod
    def call(cls, name: str, function: Callable[..., Any], args: Any, options: Any) -> Any:
        """Runs a torch function with the real tensors in place of the proxies."""
        given, structure = tree_flatten((args, options))
        # `detach` makes an alias, so that `resize_` and the like leave the real layout alone.
        real = [
            value.materialize(name).detach() if isinstance(value, TensorProxy) else value
            for value in given
        ]
        args, options = tree_unflatten(real, structure)
        result = function(*args, **options)
        # An operation in place returns its own argument, as in `x.grad *= 2`.
        return given[0] if name.endswith("_") and result is real[0] else result
