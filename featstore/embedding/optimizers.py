"""Sparse optimizers for embeddings, with torch's arithmetic and torch's defaults."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import torch

from featstore_kernels.optimize import Coefficients


class Trainable(Protocol):
    def step(self) -> None: ...

    def zero_grad(self, set_to_none: bool = True) -> None: ...


class SparseOptimizer(torch.optim.Optimizer, ABC):
    """Give it to one or more `fs.Embedding`s, which keep its state beside their rows.

    It is a torch optimizer, so torch's learning rate schedulers drive it.
    """

    rule: ClassVar[str]
    """Its name in checkpoints."""
    state_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, **settings: Any) -> None:
        for name, value in settings.items():
            if name == "betas" and not (len(value) == 2 and all(0 <= b < 1 for b in value)):
                raise ValueError(f"betas must be two numbers in [0, 1), not {value}")
            if name != "betas" and (isinstance(value, str) or not hasattr(value, "__float__")):
                raise TypeError(
                    f"{name} must be a number, not {type(value).__name__}; the optimizer is given "
                    "to the embedding, as in fs.Embedding(rows, width, fs.SparseAdam(lr=0.01))"
                )
            if name != "betas" and not 0 <= value < math.inf:
                raise ValueError(f"{name} must not be negative, but is {value}")
        super().__init__([torch.empty(0)], settings)
        self.embeddings: list[Trainable] = []

    @property
    def settings(self) -> dict[str, Any]:
        """As they are now, in plain numbers."""
        group = self.param_groups[0]
        return {
            name: tuple(map(float, group[name])) if name == "betas" else float(group[name])
            for name in self.defaults
            if name != "differentiable"  # Torch adds it when it loads a state dict.
        }

    @property
    def initial_state(self) -> float:
        return 0.0

    @abstractmethod
    def coefficients(self, step: int, gradient_scale: float) -> Coefficients:
        """For the step with this number, counted from 1."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. Applies the gradients since the last step, and discards them."""
        with torch.enable_grad():
            loss = closure and closure()
        for embedding in self.embeddings:
            embedding.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for embedding in self.embeddings:
            embedding.zero_grad()


class SparseSGD(SparseOptimizer):
    """`torch.optim.SGD` without momentum or weight decay, which would touch every row."""

    rule = "sgd"

    def __init__(self, lr: float = 1e-3) -> None:
        super().__init__(lr=lr)

    def coefficients(self, step: int, gradient_scale: float) -> Coefficients:
        return Coefficients(self.settings["lr"], gradient_scale)


class SparseAdagrad(SparseOptimizer):
    """`torch.optim.Adagrad` on sparse gradients."""

    rule = "adagrad"
    state_names = ("sum",)

    def __init__(
        self,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        *,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        super().__init__(
            lr=lr, lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value, eps=eps
        )

    @property
    def initial_state(self) -> float:
        return float(self.settings["initial_accumulator_value"])

    def coefficients(self, step: int, gradient_scale: float) -> Coefficients:
        now = self.settings
        return Coefficients(
            now["lr"] / (1 + (step - 1) * now["lr_decay"]), gradient_scale, now["eps"]
        )


class SparseAdam(SparseOptimizer):
    """`torch.optim.SparseAdam`: bias is corrected by the table's step count, not by a row's."""

    rule = "adam"
    state_names = ("exp_avg", "exp_avg_sq")

    def __init__(
        self, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(lr=lr, betas=betas, eps=eps)

    def coefficients(self, step: int, gradient_scale: float) -> Coefficients:
        now = self.settings
        first, second = now["betas"]
        size = now["lr"] * math.sqrt(1 - second**step) / (1 - first**step)
        return Coefficients(size, gradient_scale, now["eps"], 1 - first, 1 - second)
