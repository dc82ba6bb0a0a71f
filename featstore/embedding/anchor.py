"""The empty parameter through which torch reaches an embedding's gradient.

`zero_grad`, `requires_grad_`, clipping and `GradScaler` all go through a model's parameters. The
rows cannot be one, as they may lie on disk or on other ranks. So an embedding has an empty
parameter, whose `.grad` stands for the gradient of the rows.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from featstore.dtypes import Ids
from featstore.embedding.gradients import RowGradients, TableGradient, concatenate
from featstore.embedding.proxy import TensorProxy
from featstore.runtime.tracing import refuse_tracers, untraced

_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}
_ELEMENTWISE = {
    *("mul_", "div_", "__imul__", "__idiv__", "__itruediv__", "nan_to_num_"),
    *("clamp_", "clamp_min_", "clamp_max_", "clip_"),
}
"""The operations on a gradient that each rank can do on its own rows."""


class Anchor(torch.nn.Parameter):
    """An embedding's empty parameter, which belongs to the embedding's own optimizer.

    It is often also in a *dense* optimizer, one that was given `model.parameters()`. That one must
    skip it. And its `zero_grad` must keep a gradient that the embedding has yet to apply, since a
    training loop may step and zero the dense optimizer first.

    Attributes:
        embedding: The module that it belongs to.
        gradient: The gradient of the rows.
        is_hidden: Whether a dense optimizer is stepping, so that `.grad` must be None.
        dense_has_stepped: Whether a dense optimizer has skipped the present gradient.
    """

    embedding: Any
    gradient: TableGradient
    is_hidden = dense_has_stepped = False
    _is_zeroing_deferred = False
    """Whether a `zero_grad` has followed the dense step, and waits for the embedding's step."""
    _hooks: OrderedDict[int, Callable[[Tensor], Tensor | None]] | None = None
    _awaiting_hooks: list[RowGradients]
    """The gradients of the running `backward`, which the hooks get all at once."""

    @classmethod
    def create(cls, embedding: Any, gradient: TableGradient, like: Tensor) -> Anchor:
        _hide_from_dense_optimizers()
        anchor = cls(like)
        anchor.embedding, anchor.gradient = embedding, gradient
        return anchor

    @property
    @untraced
    def grad(self) -> Tensor | None:
        # A rank that had no batch still owns rows, and must join the other ranks' collectives.
        if self.is_hidden or not (self.gradient.is_set or self.gradient.is_distributed):
            return None
        proxy: _GradientProxy = _GradientProxy.create((0,), self.gradient.device)
        proxy.anchor = self
        return proxy

    @grad.setter
    @untraced
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            self.zero_or_defer(set_to_none=True)
        elif not isinstance(current := self.grad, TensorProxy):
            raise RuntimeError("an fs.Embedding's gradient cannot be replaced; use backward()")
        elif getattr(value, "anchor", None) is not self:
            current.overwrite(value)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """As for any tensor. The hook gets a row for each distinct id of this rank's `backward`."""
        if self._hooks is None:
            # Autograd calls this once in a `backward`, after all of the embedding's lookups.
            super().register_hook(lambda _: self._run_hooks())  # type: ignore[no-untyped-call]
            self._hooks, self._awaiting_hooks = OrderedDict(), []
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def accumulate(self, ids: Ids, values: Tensor) -> None:
        """Takes the gradient of one lookup."""
        if self.is_hidden:  # A dense step has raised, so `zero_grad` could not see the gradient.
            self.is_hidden = False
            self.zero(set_to_none=True)
        if self._is_zeroing_deferred:
            self.zero(set_to_none=True)
            raise RuntimeError(
                "the rows of an fs.Embedding are not being trained: torch's optimizers cannot "
                "update them, and their last gradient was zeroed unused. Call "
                "embedding.optimizer.step() too, or embedding.zero_grad() to skip a step on purpose"
            )
        if self._hooks:
            self._awaiting_hooks.append(RowGradients(ids, values.reshape(-1, values.shape[-1])))
        else:
            self.gradient.add(ids, values)

    def zero(self, set_to_none: bool) -> None:
        """Serves the `zero_grad` of the embedding and of its own optimizer."""
        self.gradient.zero(set_to_none)
        self.dense_has_stepped = self._is_zeroing_deferred = False

    def zero_or_defer(self, set_to_none: bool) -> None:
        """Serves the `zero_grad` of a parent module and of a dense optimizer."""
        if self.dense_has_stepped:
            self._is_zeroing_deferred = True
        else:
            self.gradient.zero(set_to_none)

    def end_step(self) -> None:
        """Discards the gradient that the embedding's step has taken."""
        self.gradient.discard(set_to_none=self._is_zeroing_deferred)
        self.dense_has_stepped = self._is_zeroing_deferred = False

    def _run_hooks(self) -> None:
        parts, self._awaiting_hooks = self._awaiting_hooks, []
        if parts:
            width = parts[0].values.shape[1]
            ids, values = concatenate(width, parts).summed()
            for hook in list((self._hooks or {}).values()):
                values = values if (result := hook(values)) is None else result
            self.gradient.add(ids, values.float().expand(len(ids), width))

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("an fs.Embedding and its optimizer cannot be copied; use state_dict()")

    __deepcopy__ = __reduce_ex__


class Lookup(torch.autograd.Function):
    """The autograd node that reads rows, and gives their gradient to the anchor."""

    @staticmethod
    def forward(context: Any, anchor: Anchor, read: Callable[[], Tensor], ids: Ids) -> Tensor:
        context.anchor, context.ids = anchor, ids
        return read()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, ...]:
        refuse_tracers()
        try:
            torch._C._will_engine_execute_node(context.next_functions[0][0])
        except RuntimeError:  # Torch raises it if `autograd.grad` has asked for the anchor.
            raise RuntimeError(
                "torch.autograd.grad cannot return the gradient of an fs.Embedding; leave "
                "embedding.anchor out of its inputs, or ask for that of the rows that it returned"
            ) from None
        if context.anchor.requires_grad:
            context.anchor.accumulate(context.ids, gradients[0])
        return None, None, None


class _GradientProxy(TensorProxy):
    """The anchor's `.grad`: a row for each of the table's rows that has a gradient."""

    anchor: Anchor

    def materialize(self, operation: str) -> Tensor:
        gradient = self.anchor.gradient
        if gradient.is_distributed and operation.removeprefix("_foreach_") not in _ELEMENTWISE:
            raise RuntimeError(
                "the gradient of an fs.Embedding with a group is spread over the ranks. It can be "
                f"zeroed, scaled and clipped, and has a norm(), but it does not support {operation}"
            )
        return gradient.summed().rows.values

    @classmethod
    def call(cls, name: str, function: Callable[..., Any], args: Any, options: Any) -> Any:
        first: Any = args[0] if args else None
        origin = getattr(function, "namespace", None) or getattr(function, "__module__", None)
        if str(origin).endswith("c10d"):  # That is `torch.distributed`.
            raise RuntimeError(
                f"{name} would mix the gradients of different rows. An fs.Embedding with a group "
                "averages its own, so leave embedding.anchor out"
            )
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(function, *args)
        if name in ("_foreach_zero_", "_foreach_norm"):
            method = name.removeprefix("_foreach_")
            return [getattr(tensor, method)(*args[1:]) for tensor in first]
        if name == "zero_" and isinstance(first, cls):  # A sparse gradient forgets its rows.
            first.anchor.zero_or_defer(set_to_none=False)
            return first
        if (
            name in _NORMS
            and isinstance(first, cls)
            and (order := _norm_order(*args[1:], **options))
        ):
            return first.anchor.gradient.norm(order)
        return super().call(name, function, args, options)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<the gradient of {self.anchor.embedding}>"


def _norm_order(
    given: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any
) -> float | None:
    """Returns the order of a norm over all elements, or None for any other kind of norm."""
    order = options.get("p", options.get("ord", given))
    order = 2 if order in (None, "fro") else order
    is_plain = dim is None and not keepdim and not isinstance(order, str) and order > 0
    return float(order) if is_plain else None


def _unscale(
    function: Callable[..., None], tensors: list[Tensor], found_inf: Tensor, factor: Tensor
) -> None:
    """Does what `GradScaler` asks of `function`, for gradients of which some are proxies."""
    if dense := [tensor for tensor in tensors if not isinstance(tensor, _GradientProxy)]:
        function(dense, found_inf, factor)
    for gradient in (t.anchor.gradient for t in tensors if isinstance(t, _GradientProxy)):
        gradient.unscale(float(factor))
        if gradient.has_overflowed:
            found_inf.fill_(1)


@functools.cache
def _hide_from_dense_optimizers() -> None:
    """Registers hooks with torch, so that an anchor has no gradient while a dense step runs."""
    # Otherwise `torch.compile` would trace an anchor and its gradient as plain tensors.
    opaque: set[type] = getattr(torch._dynamo.config, "nontraceable_tensor_subclasses", set())
    opaque.update({Anchor, _GradientProxy})
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: Any, options: Any) -> Any:
    if not (anchors := _foreign_anchors(optimizer)):
        return None

    def hide(is_hidden: bool) -> None:
        for anchor in anchors:
            anchor.is_hidden = is_hidden

    def unhidden_closure() -> Any:
        """The closure calls `zero_grad` and `backward`, which must see the gradient."""
        hide(False)
        loss = closure()
        hide(True)
        return loss

    hide(True)
    if callable(closure := options.get("closure")):
        return args, {**options, "closure": unhidden_closure}
    if len(args) > 1 and callable(closure := args[1]):  # `args[0]` is the optimizer.
        return (args[0], unhidden_closure, *args[2:]), options
    return None


def _after_step(optimizer: Optimizer, args: Any, options: Any) -> None:
    for anchor in _foreign_anchors(optimizer):
        anchor.is_hidden = False
        anchor.dense_has_stepped |= anchor.gradient.has_rows


def _foreign_anchors(optimizer: Optimizer) -> list[Anchor]:
    """Returns the anchors that the optimizer holds, but does not train."""
    if getattr(optimizer, "_trains_embeddings", False):
        return []
    return [p for group in optimizer.param_groups for p in group["params"] if type(p) is Anchor]
