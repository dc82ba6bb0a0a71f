"""Sparse optimizers for embeddings, with torch's arithmetic and torch's defaults."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

import torch

from featstore.embedding.anchor import Anchor
from featstore.embedding.state_dicts import StateTensors
from featstore.runtime.tracing import untraced
from featstore_kernels.optimize import Coefficients

_UNSUPPORTED = ("momentum", "weight_decay", "maximize", "amsgrad")
"""Settings of torch's optimizers."""


class Trainable(Protocol):
    state_tensors: StateTensors

    def step(self) -> None: ...

    def zero_grad(self, set_to_none: bool = True) -> None: ...


class SparseOptimizer(torch.optim.Optimizer, ABC):
    """Give it to one or more `fs.Embedding`s, which keep its state beside their rows.

    It is a torch optimizer, so torch's learning rate schedulers and `GradScaler` drive it.
    """

    rule: ClassVar[str]
    """Its name in checkpoints."""
    state_names: ClassVar[tuple[str, ...]] = ()
    trains_embeddings = True
    """Their anchors hide their gradients from any optimizer that lacks this."""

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
        super().__init__([{"params": []}], settings)

    @property
    def embeddings(self) -> list[Trainable]:
        return [anchor.embedding for anchor in self.param_groups[0]["params"]]

    def attach(self, anchor: Anchor) -> None:
        """For embeddings: trains this one from now on."""
        self.param_groups[0]["params"].append(anchor)

    def detach(self, anchor: Anchor) -> None:
        group = self.param_groups[0]
        group["params"] = [other for other in group["params"] if other is not anchor]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Raises `TypeError`, as it trains only the embeddings that were built with it."""
        if self.param_groups:
            raise TypeError(
                f"fs.{type(self).__name__} trains only the embeddings that were built with it; "
                "give other parameters to an optimizer from torch.optim"
            )
        super().add_param_group(param_group)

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
    def coefficients(self, step: int) -> Coefficients:
        """For the step with this number, counted from 1."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. Applies the gradients since the last step, and discards them."""
        loss = closure and torch.enable_grad()(closure)()
        self._step_all()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for embedding in self.embeddings:
            embedding.zero_grad(set_to_none)

    @untraced
    def state_dict(self) -> dict[str, Any]:
        """As torch's optimizer of this kind gives it. Its tensors are like the embedding's own."""
        state = {
            i: {"step": own.steps} | {name: own.get(name) for name in self.state_names}
            for i, own in enumerate(embedding.state_tensors for embedding in self.embeddings)
        }
        return super().state_dict() | {"state": state}

    @untraced
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Collective. Takes the state dict of this or of torch's optimizer of the same kind.

        Raises:
            ValueError: If it is of another kind of optimizer, or of other tables.
        """
        tables = [embedding.state_tensors for embedding in self.embeddings]
        group, *others = state_dict["param_groups"]
        entries = [state_dict["state"].get(i, {}) for i in group["params"]]
        entries = entries if any(entries) else [{} for _ in tables]
        if others or len(entries) != len(tables):
            raise ValueError(f"the state dict is not of one group of {len(tables)} embeddings")
        missing = [name for name in self.settings if name not in group]
        if wrong := missing + [name for name in _UNSUPPORTED if group.get(name)]:
            raise ValueError(f"the state dict's {wrong[0]} does not suit fs.{type(self).__name__}")
        states = list(map(self._checked_state, tables, entries))

        own = {**group, "params": list(range(len(tables)))}
        super().load_state_dict({"state": {}, "param_groups": [own]})
        for table, entry, state in zip(tables, entries, states, strict=True):
            table.restore(state)
            if (steps := int(entry.get("step", table.steps))) != table.steps:
                table.mark_changed(steps)

    @untraced
    def _step_all(self) -> None:
        for embedding in self.embeddings:
            embedding.step()

    def _checked_state(self, table: StateTensors, entry: Mapping[str, Any]) -> dict[str, Any]:
        state = {name: own for name, own in entry.items() if name != "step" and own is not None}
        # One with no state fits a table that has none yet, or has had it from a checkpoint.
        is_needless = not entry and (table.is_as_in_a_checkpoint or not table.steps)
        if state.keys() != set(self.state_names) and not is_needless:
            raise ValueError(
                f"fs.{type(self).__name__} needs the state {list(self.state_names)}, but the state "
                f"dict has {list(state)}"
            )
        for name, value in state.items():
            table.check(name, value)
        return state


class SparseSGD(SparseOptimizer):
    """`torch.optim.SGD` without momentum or weight decay, which would touch every row."""

    rule = "sgd"

    def __init__(self, lr: float = 1e-3) -> None:
        super().__init__(lr=lr)

    def coefficients(self, step: int) -> Coefficients:
        return Coefficients(self.param_groups[0]["lr"])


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

    def coefficients(self, step: int) -> Coefficients:
        now = self.param_groups[0]
        return Coefficients(now["lr"] / (1 + (step - 1) * now["lr_decay"]), now["eps"])


class SparseAdam(SparseOptimizer):
    """`torch.optim.SparseAdam`: bias is corrected by the table's step count, not by a row's."""

    rule = "adam"
    state_names = ("exp_avg", "exp_avg_sq")

    def __init__(
        self, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(lr=lr, betas=betas, eps=eps)

    def coefficients(self, step: int) -> Coefficients:
        now = self.param_groups[0]
        first, second = now["betas"]
        size = now["lr"] * math.sqrt(1 - second**step) / (1 - first**step)
        return Coefficients(size, now["eps"], 1 - first, 1 - second)
