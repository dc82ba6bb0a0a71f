"""Sparse optimizers for embeddings, with torch's arithmetic and torch's defaults."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from featstore.embedding.state_dicts import StateTensors
from featstore.runtime.tracing import untraced
from featstore_kernels.optimize import Coefficients

_UNSUPPORTED = ("momentum", "weight_decay", "maximize", "amsgrad")
"""The settings of torch's optimizers that a loaded state dict must not turn on."""


class SparseOptimizer(torch.optim.Optimizer, ABC):
    """The base of the optimizers. Embeddings that are built with one keep its state.

    It is a torch optimizer, so torch's learning rate schedulers and `GradScaler` drive it. Its
    parameters are the anchors of its embeddings, which add and remove them.

    Attributes:
        rule: Its name in checkpoints.
        state_names: The tensors that it keeps for a table, by their names in torch.
    """

    rule: ClassVar[str]
    state_names: ClassVar[tuple[str, ...]] = ()
    _trains_embeddings = True
    """An anchor hides its gradient from the step of any optimizer that lacks this."""

    def __init__(self, **settings: Any) -> None:
        for name, value in settings.items():
            if name == "betas":
                if not (len(value) == 2 and all(0 <= beta < 1 for beta in value)):
                    raise ValueError(f"betas must be two numbers in [0, 1), not {value}")
            elif isinstance(value, str) or not hasattr(value, "__float__"):
                raise TypeError(
                    f"{name} must be a number, not {type(value).__name__}; the optimizer is given "
                    "to the embedding, as in fs.Embedding(rows, width, fs.SparseAdam(lr=0.01))"
                )
            elif not 0 <= value < math.inf:
                raise ValueError(f"{name} must not be negative, but is {value}")
        super().__init__([{"params": []}], settings)

    @property
    def embeddings(self) -> list[Any]:
        """The open embeddings that were built with this optimizer, in that order."""
        return [anchor.embedding for anchor in self.param_groups[0]["params"]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuse more parameters, as this optimizer trains only its embeddings.

        Args:
            param_group: The parameters that a torch optimizer would add.

        Raises:
            TypeError: Always, once the optimizer is built.
        """
        if self.param_groups:
            raise TypeError(
                f"fs.{type(self).__name__} trains only the embeddings that were built with it; "
                "give other parameters to an optimizer from torch.optim"
            )
        super().add_param_group(param_group)

    @property
    def settings(self) -> dict[str, Any]:
        """The optimizer's arguments by name, as floats, with any change by a scheduler."""
        group = self.param_groups[0]
        return {
            name: tuple(map(float, group[name])) if name == "betas" else float(group[name])
            for name in self.defaults
            if name != "differentiable"  # Torch adds it when it loads a state dict.
        }

    @abstractmethod
    def _coefficients(self, step: int) -> Coefficients:
        """The numbers that the update kernel needs in step number `step`, counted from 1."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply each embedding's gradient since its last step, and discard it.

        With a group it is collective, also on a rank that had no batch.

        Args:
            closure: A function that computes the loss and calls `backward`. It runs first.

        Returns:
            What `closure` returned, or None.

        Raises:
            OSError: If a table's working file fails. Some rows may then have taken the step.
        """
        loss = closure and torch.enable_grad()(closure)()
        self._step_all()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradient of each embedding.

        Args:
            set_to_none: If False, the next step counts even without a new gradient, as in torch.
        """
        for embedding in self.embeddings:
            embedding.zero_grad(set_to_none)

    @untraced
    def state_dict(self) -> dict[str, Any]:
        """Return the settings and the state, in the form of torch's optimizer of this kind.

        Returns:
            A dict whose tensors follow the tables as they train, like an embedding's `weight`.
        """
        state = {
            i: {"step": own.steps} | {name: own.get(name) for name in self.state_names}
            for i, own in enumerate(embedding.state_tensors for embedding in self.embeddings)
        }
        return super().state_dict() | {"state": state}

    @untraced
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the settings and the state. With a group it is collective.

        Args:
            state_dict: The state dict of this or of torch's optimizer of the same kind.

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
        # The state may be missing if the table has taken no step, or has come from a checkpoint.
        may_be_missing = not entry and (table.checkpoint_ids or not table.steps)
        if state.keys() != set(self.state_names) and not may_be_missing:
            raise ValueError(
                f"fs.{type(self).__name__} needs the state {list(self.state_names)}, but the state "
                f"dict has {list(state)}"
            )
        for name, value in state.items():
            table.check(name, value)
        return state


class SparseSGD(SparseOptimizer):
    """`torch.optim.SGD` for the embeddings that are built with it. It keeps no state.

    It has no momentum or weight decay, which would change every row in every step.

    Args:
        lr: The learning rate.

    Raises:
        ValueError: If `lr` is negative or not finite.
        TypeError: If a setting is not a number, as when it is given `model.parameters()`.

    Example:
        >>> optimizer = fs.SparseSGD(lr=0.1)
        >>> embedding = fs.Embedding(3, 2, optimizer, std=0)
        >>> (2 * embedding([1])).sum().backward()
        >>> optimizer.step()
        >>> embedding([0, 1]).detach()
        tensor([[ 0.0000,  0.0000],
                [-0.2000, -0.2000]])
    """

    rule = "sgd"

    def __init__(self, lr: float = 1e-3) -> None:
        super().__init__(lr=lr)

    def _coefficients(self, step: int) -> Coefficients:
        return Coefficients(self.param_groups[0]["lr"])


class SparseAdagrad(SparseOptimizer):
    """`torch.optim.Adagrad` for the embeddings that are built with it.

    It keeps a sum of squared gradients for each value, so a table takes twice its own size.

    Args:
        lr: The learning rate.
        lr_decay: Step `n` uses the learning rate `lr / (1 + (n - 1) * lr_decay)`.
        initial_accumulator_value: The value that each sum starts from.
        eps: What is added to the root of the sum before dividing by it.

    Raises:
        ValueError: If a setting is negative or not finite.
        TypeError: If a setting is not a number, as when it is given `model.parameters()`.

    Example:
        >>> optimizer = fs.SparseAdagrad(lr=0.1)
        >>> embedding = fs.Embedding(3, 2, optimizer, std=0)
        >>> (2 * embedding([1])).sum().backward()
        >>> optimizer.step()
        >>> embedding([0, 1]).detach()
        tensor([[ 0.0000,  0.0000],
                [-0.1000, -0.1000]])
    """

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

    def _coefficients(self, step: int) -> Coefficients:
        now = self.param_groups[0]
        return Coefficients(now["lr"] / (1 + (step - 1) * now["lr_decay"]), now["eps"])


class SparseAdam(SparseOptimizer):
    """`torch.optim.SparseAdam` for the embeddings that are built with it.

    It keeps two averages for each value, so a table takes three times its own size. A step changes
    only the rows that have a gradient. As in torch, the bias correction uses the table's step
    count, and not a row's.

    Args:
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: What is added to the root of the second average before dividing by it.

    Raises:
        ValueError: If a setting is negative or not finite, or a beta is not below 1.
        TypeError: If a setting is not a number, as when it is given `model.parameters()`.

    Example:
        >>> optimizer = fs.SparseAdam(lr=0.1)
        >>> embedding = fs.Embedding(3, 2, optimizer, std=0)
        >>> (2 * embedding([1])).sum().backward()
        >>> optimizer.step()
        >>> embedding([0, 1]).detach()
        tensor([[ 0.0000,  0.0000],
                [-0.1000, -0.1000]])
    """

    rule = "adam"
    state_names = ("exp_avg", "exp_avg_sq")

    def __init__(
        self, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(lr=lr, betas=betas, eps=eps)

    def _coefficients(self, step: int) -> Coefficients:
        now = self.param_groups[0]
        first, second = now["betas"]
        size = now["lr"] * math.sqrt(1 - second**step) / (1 - first**step)
        return Coefficients(size, now["eps"], 1 - first, 1 - second)
