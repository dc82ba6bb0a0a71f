"""The empty parameter through which torch reaches an embedding's gradient.

`zero_grad`, `requires_grad_`, clipping and `GradScaler` all go through a model's parameters. The
rows cannot be one, as they may lie on disk or on other ranks. So an embedding has an empty
parameter, whose `.grad` stands for the gradient of the rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from featstore.dtypes import Ids
from featstore.embedding.gradients import Gradient
from featstore.embedding.stand_in import StandIn

_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}
_ROW_BY_ROW = {
    *("mul_", "div_", "__imul__", "__idiv__", "__itruediv__", "nan_to_num_"),
    *("clamp_", "clamp_min_", "clamp_max_", "clip_"),
}
"""Operations that each rank can do on its own rows."""


class Anchor(torch.nn.Parameter):
    """It is in the embedding's optimizer, and often also in a dense one, which must pass it over.

    Attributes:
        embedding: its module, for the optimizer to step.
    """

    embedding: Any
    gradient: Gradient
    is_hidden = False
    """Whether another optimizer is taking a step."""
    was_passed_over = False
    """Whether one has done so since the embedding's own optimizer was last called."""
    _was_zeroed_early = False

    @classmethod
    def of(cls, embedding: Any, gradient: Gradient, like: Tensor) -> Anchor:
        _hide_from_other_optimizers()
        anchor = cls(like)
        anchor.embedding, anchor.gradient = embedding, gradient
        gradient.device = like.device
        return anchor

    @property
    def grad(self) -> Tensor | None:
        # A rank with no batch has a part in the others' gradient, and must join in their calls.
        if self.is_hidden or not (self.gradient.is_set or self.gradient.is_shared):
            return None
        stand_in: _GradientStandIn = _GradientStandIn.blank((0,), self.gradient.device)
        stand_in.anchor = self
        return stand_in

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            self.zero_for_others(set_to_none=True)
        elif not (isinstance(value, _GradientStandIn) and value.anchor is self):
            if self.gradient.is_shared or value.shape != self.gradient.values().shape:
                raise RuntimeError(
                    "an fs.Embedding's gradient cannot be replaced; change it in place, as with "
                    "grad.mul_(), or add to it with backward()"
                )
            self.gradient.values().copy_(value.detach())

    def accumulate(self, ids: Ids, values: Tensor) -> None:
        self.is_hidden = False  # In case another optimizer's step has failed.
        if self._was_zeroed_early:
            self.zero(set_to_none=True)
            raise RuntimeError(
                "the rows of an fs.Embedding are not being trained: torch's optimizers cannot "
                "update them, and their last gradient was zeroed unused. Call "
                "embedding.optimizer.step() too, or embedding.zero_grad() to skip a step on purpose"
            )
        self.gradient.add(ids, values)

    def zero(self, set_to_none: bool) -> None:
        """For the embedding and its own optimizer."""
        self.gradient.zero(set_to_none)
        self.was_passed_over = self._was_zeroed_early = False

    def zero_for_others(self, set_to_none: bool) -> None:
        """After a dense step, the gradient is kept for a step of its own that may still follow."""
        if self.was_passed_over:
            self._was_zeroed_early = True
        else:
            self.gradient.zero(set_to_none)

    def end_step(self) -> None:
        self.gradient.discard(set_to_none=self._was_zeroed_early)
        self.was_passed_over = self._was_zeroed_early = False

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("an fs.Embedding and its optimizer cannot be copied; use state_dict()")

    __deepcopy__ = __reduce_ex__


class Lookup(torch.autograd.Function):
    """Reads rows, and gives their gradient to the anchor's embedding."""

    @staticmethod
    def forward(context: Any, anchor: Anchor, read: Callable[[], Tensor], ids: Ids) -> Tensor:
        context.anchor, context.ids = anchor, ids
        return read()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, ...]:
        try:
            torch._C._will_engine_execute_node(context.next_functions[0][0])
        except RuntimeError:  # Which is how torch says that it is asked to return this gradient.
            raise RuntimeError(
                "torch.autograd.grad cannot return the gradient of an fs.Embedding; leave "
                "embedding.anchor out of its inputs, or ask for that of the rows that it returned"
            ) from None
        if context.anchor.requires_grad:
            context.anchor.accumulate(context.ids, gradients[0])
        return None, None, None


class _GradientStandIn(StandIn):
    """The anchor's `.grad`: a row for each of the table's rows that has a gradient."""

    anchor: Anchor

    def resolve(self, operation: str) -> Tensor:
        gradient = self.anchor.gradient
        if gradient.is_shared and operation.removeprefix("_foreach_") not in _ROW_BY_ROW:
            raise RuntimeError(
                "the gradient of an fs.Embedding with a group is spread over the ranks. It can be "
                f"zeroed, scaled and clipped, and has a norm(), but it does not support {operation}"
            )
        return gradient.values()

    @classmethod
    def call(cls, name: str, function: Callable[..., Any], args: Any, options: Any) -> Any:
        first: Any = args[0] if args else None
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(function, *args)
        if name in ("_foreach_zero_", "_foreach_norm"):
            method = name.removeprefix("_foreach_")
            return [getattr(tensor, method)(*args[1:]) for tensor in first]
        if name == "zero_" and isinstance(first, cls):  # It forgets the rows, as a sparse one does.
            first.anchor.zero_for_others(set_to_none=False)
            return first
        if name in _NORMS and isinstance(first, cls) and (order := _order(*args[1:], **options)):
            return first.anchor.gradient.norm(order)
        return super().call(name, function, args, options)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<the gradient of {self.anchor.embedding}>"


def _order(given: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> float | None:
    """The order of a norm over all elements, from any of torch's spellings. None for any other."""
    order = options.get("p", options.get("ord", given))
    order = 2 if order in (None, "fro") else order
    is_plain = dim is None and not keepdim and not isinstance(order, str) and order > 0
    return float(order) if is_plain else None


def _unscale(
    function: Callable[..., None], tensors: list[Tensor], found_inf: Tensor, factor: Tensor
) -> None:
    """What `GradScaler` does to the gradients of one optimizer."""
    if dense := [tensor for tensor in tensors if not isinstance(tensor, _GradientStandIn)]:
        function(dense, found_inf, factor)
    for gradient in (t.anchor.gradient for t in tensors if isinstance(t, _GradientStandIn)):
        gradient.unscale(float(factor))
        if gradient.has_overflowed:
            found_inf.fill_(1)


@functools.cache
def _hide_from_other_optimizers() -> None:
    """During the step of one that was given `model.parameters()`, an anchor has no gradient."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: Any, options: Any) -> Any:
    if not (anchors := _foreign_anchors(optimizer)):
        return None

    def hide(is_hidden: bool) -> None:
        for anchor in anchors:
            anchor.is_hidden = is_hidden

    def in_sight() -> Any:
        hide(False)
        loss = closure()
        hide(True)
        return loss

    hide(True)
    if callable(closure := options.get("closure")):
        return args, {**options, "closure": in_sight}
    if len(args) > 1 and callable(closure := args[1]):  # The first is the optimizer.
        return (args[0], in_sight, *args[2:]), options
    return None


def _after_step(optimizer: Optimizer, args: Any, options: Any) -> None:
    for anchor in _foreign_anchors(optimizer):
        anchor.is_hidden = False
        anchor.was_passed_over |= anchor.gradient.has_rows


def _foreign_anchors(optimizer: Optimizer) -> list[Anchor]:
    if getattr(optimizer, "trains_embeddings", False):
        return []
    return [p for group in optimizer.param_groups for p in group["params"] if type(p) is Anchor]
