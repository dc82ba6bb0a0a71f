"""The empty parameter through which torch reaches an embedding's gradient.

`zero_grad`, `requires_grad_`, clipping and `GradScaler` all go through a model's parameters. The
rows cannot be one, as they may lie on disk or on other ranks. So an embedding has an empty
parameter, whose `.grad` stands for the gradient of the rows.
"""

from __future__ import annotations

import enum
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
from featstore.embedding.gradients import Gradient, RowGradients, joined
from featstore.embedding.stand_in import StandIn
from featstore.runtime.tracing import refuse_tracers, untraced

_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}
_ROW_BY_ROW = {
    *("mul_", "div_", "__imul__", "__idiv__", "__itruediv__", "nan_to_num_"),
    *("clamp_", "clamp_min_", "clamp_max_", "clip_"),
}
"""Operations that each rank can do on its own rows."""


class _Stage(enum.Enum):
    """How far a dense optimizer that holds the anchor has come, since the embedding's last step."""

    IDLE = enum.auto()
    STEPPED = enum.auto()
    """It has passed a gradient over, which the embedding's own optimizer has yet to apply."""
    ZEROED = enum.auto()
    """`zero_grad` has followed. The gradient is kept, as that step may still come."""


class Anchor(torch.nn.Parameter):
    """It is in the embedding's optimizer, and often also in a dense one, which must pass it over.

    Attributes:
        embedding: its module, for the optimizer to step.
    """

    embedding: Any
    gradient: Gradient
    _dense_stage = _Stage.IDLE
    _is_hidden = False
    _hooks: OrderedDict[int, Callable[[Tensor], Tensor | None]]
    _unhooked: list[RowGradients]
    """What the running `backward` has brought, if there are hooks for it to go through."""

    @classmethod
    def of(cls, embedding: Any, gradient: Gradient, like: Tensor) -> Anchor:
        _hide_from_other_optimizers()
        anchor = cls(like)
        anchor.embedding, anchor.gradient = embedding, gradient
        gradient.device = like.device
        return anchor

    @property
    @untraced
    def grad(self) -> Tensor | None:
        # A rank with no batch has a part in the others' gradient, and must join in their calls.
        if self._is_hidden or not (self.gradient.is_set or self.gradient.is_shared):
            return None
        stand_in: _GradientStandIn = _GradientStandIn.blank((0,), self.gradient.device)
        stand_in.anchor = self
        return stand_in

    @grad.setter
    @untraced
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            self.zero_as_parameter(set_to_none=True)
        elif not isinstance(current := self.grad, StandIn):
            raise RuntimeError("an fs.Embedding's gradient cannot be replaced; use backward()")
        elif getattr(value, "anchor", None) is not self:
            current.overwrite(value)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """As for any tensor. It gets a row for each distinct id of this rank's `backward`."""
        if not hasattr(self, "_hooks"):
            # Autograd calls this once, when all lookups have reported.
            super().register_hook(lambda _: self._run_hooks())  # type: ignore[no-untyped-call]
            self._hooks, self._unhooked = OrderedDict(), []
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def accumulate(self, ids: Ids, values: Tensor) -> None:
        if self._is_hidden:  # A dense step has failed, and `zero_grad` could not see the gradient.
            self._is_hidden = False
            self.zero(set_to_none=True)
        if self._dense_stage is _Stage.ZEROED:
            self.zero(set_to_none=True)
            raise RuntimeError(
                "the rows of an fs.Embedding are not being trained: torch's optimizers cannot "
                "update them, and their last gradient was zeroed unused. Call "
                "embedding.optimizer.step() too, or embedding.zero_grad() to skip a step on purpose"
            )
        if getattr(self, "_hooks", None):
            self._unhooked.append(RowGradients(ids, values.reshape(-1, values.shape[-1])))
        else:
            self.gradient.add(ids, values)

    def zero(self, set_to_none: bool) -> None:
        """For the `zero_grad` of the embedding and of its own optimizer."""
        self.gradient.zero(set_to_none)
        self._dense_stage = _Stage.IDLE

    def zero_as_parameter(self, set_to_none: bool) -> None:
        """For the `zero_grad` of a parent or of a dense optimizer."""
        if self._dense_stage is _Stage.IDLE:
            self.gradient.zero(set_to_none)
        else:
            self._dense_stage = _Stage.ZEROED

    def end_step(self) -> None:
        self.gradient.discard(set_to_none=self._dense_stage is _Stage.ZEROED)
        self._dense_stage = _Stage.IDLE

    def hide(self, is_hidden: bool) -> None:
        """A dense optimizer must find no gradient here while it steps."""
        self._is_hidden = is_hidden

    def end_dense_step(self) -> None:
        self._is_hidden = False
        if self._dense_stage is _Stage.IDLE and self.gradient.has_rows:
            self._dense_stage = _Stage.STEPPED

    def _run_hooks(self) -> None:
        parts, self._unhooked = self._unhooked, []
        if parts:
            ids, values = joined(parts[0].values.shape[1], parts).summed()
            for hook in list(self._hooks.values()):
                values = values if (result := hook(values)) is None else result
            self.gradient.add(ids, values.float().expand(len(ids), parts[0].values.shape[1]))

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
        refuse_tracers()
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
        origin = getattr(function, "namespace", None) or getattr(function, "__module__", None)
        if str(origin).endswith("c10d"):  # Torch's collectives.
            raise RuntimeError(
                f"{name} would mix the gradients of different rows. An fs.Embedding with a group "
                "averages its own, so leave embedding.anchor out"
            )
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(function, *args)
        if name in ("_foreach_zero_", "_foreach_norm"):
            method = name.removeprefix("_foreach_")
            return [getattr(tensor, method)(*args[1:]) for tensor in first]
        if name == "zero_" and isinstance(first, cls):  # It forgets the rows, as a sparse one does.
            first.anchor.zero_as_parameter(set_to_none=False)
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
    # `torch.compile` would take an anchor for a plain parameter, and its gradient for one too.
    opaque: set[type] = getattr(torch._dynamo.config, "nontraceable_tensor_subclasses", set())
    opaque.update({Anchor, _GradientStandIn})
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: Any, options: Any) -> Any:
    if not (anchors := _foreign_anchors(optimizer)):
        return None

    def hide(is_hidden: bool) -> None:
        for anchor in anchors:
            anchor.hide(is_hidden)

    def unhidden_closure() -> Any:
        hide(False)
        loss = closure()
        hide(True)
        return loss

    hide(True)
    if callable(closure := options.get("closure")):
        return args, {**options, "closure": unhidden_closure}
    if len(args) > 1 and callable(closure := args[1]):  # The first is the optimizer.
        return (args[0], unhidden_closure, *args[2:]), options
    return None


def _after_step(optimizer: Optimizer, args: Any, options: Any) -> None:
    for anchor in _foreign_anchors(optimizer):
        anchor.end_dense_step()


def _foreign_anchors(optimizer: Optimizer) -> list[Anchor]:
    if getattr(optimizer, "trains_embeddings", False):
        return []
    return [p for group in optimizer.param_groups for p in group["params"] if type(p) is Anchor]
