"""A trainable table over the same tiers and partitions as a feature."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from featstore import registry
from featstore.cache.budget import Amount, Budget
from featstore.cache.table import ClosedError
from featstore.device import CPU, DeviceLike, open_device
from featstore.distributed.channel import connecting
from featstore.distributed.partition import Partition, agree_on_layout
from featstore.dtypes import Ids
from featstore.embedding import checkpoint
from featstore.embedding.gradients import Delivery, Gradients, Lookup
from featstore.embedding.manifest import Description
from featstore.embedding.optimizers import SparseOptimizer
from featstore.embedding.readers import GroupReader, Reader
from featstore.embedding.rows import OwnRows, Room
from featstore.embedding.start import WEIGHT, Drawn, copy_from
from featstore.ids import as_integers, flat_ids
from featstore.stats import Stats
from featstore.storage.cache_folder import cache_folder
from featstore.storage.source import Source, SourceLike
from featstore_kernels.random import derive_key

T = TypeVar("T")
PathLike = str | os.PathLike[str]


class Embedding(torch.nn.Module):
    """`nn.Embedding(sparse=True)` in float32, across ranks and larger than memory if need be.

    With a `group`, building it, `step`, `assign`, `save`, `load` and `close` are collective. It has
    no torch parameters: DDP leaves it alone, and its rows are saved by `save`, not `state_dict`.

    Args:
        optimizer: its state lives beside the rows, within the same budgets. None freezes them.
        std, seed: rows start normal, whatever the partition. By default the seed is drawn from
            the first rank's torch generator.
        cpu_cache, gpu_cache: this rank's budgets. The GPU's needs `device`, and no reader group.
        device: where rows come back. By default the device of `ids`.
        directory: for the working files of a table that does not fit.
        group, partition, read_group_size: as for `Feature`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        optimizer: SparseOptimizer | None,
        *,
        std: float = 1.0,
        seed: int | None = None,
        cpu_cache: Amount = "auto",
        gpu_cache: Amount = "auto",
        device: DeviceLike | None = None,
        directory: PathLike | None = None,
        group: dist.ProcessGroup | None = None,
        partition: Partition = None,
        read_group_size: int | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.optimizer, self.name = optimizer, "the embedding"
        self.steps = 0
        """The optimizer steps that had a gradient."""
        self._pending: list[Gradients] = []
        self._requires_grad, self._closed = True, False
        budget = Budget(None, None)

        def describe() -> dict[str, Any]:
            _check_arguments(num_embeddings, embedding_dim, optimizer, std)
            self.device = None if device is None else torch.device(device)
            budget.resize(cpu_cache, gpu_cache)
            shape = int(num_embeddings), int(embedding_dim)
            rule = optimizer and (optimizer.rule, optimizer.settings)
            return {"the shape": shape, "the optimizer": rule, "std": std, "seed": seed}

        def place() -> None:
            shared = self._layout.group_size > 1
            room = _room(budget, self.device, shared, directory)
            moments = len(optimizer.state_names) if optimizer else 0
            start = Drawn(derive_key(first_seed), float(std), self._first_state).fill
            self._rows = OwnRows(
                self._layout.rows, int(embedding_dim), moments, start, room, shared
            )

        with connecting(group) as channel:
            channel.agree("Embedding", describe)
            drawn = int(torch.randint(2**62, ())) if seed is None else operator.index(seed)
            first_seed = channel.gather("Embedding", drawn)[0]
            self._layout = agree_on_layout(
                channel, num_embeddings, partition, read_group_size, budget.cpu_total()
            )
            channel.together("Embedding", place)
            channel.prepare_all_to_all()
        self._channel = channel
        kind = Reader if self._layout.group_size == 1 else GroupReader
        self._reader = kind(self._rows, channel, self._layout)
        self._reader.feature.name = self.name
        if optimizer:
            optimizer.embeddings.append(self)
        registry.features.add(self)

    @property
    def partition(self) -> list[int]:
        return list(self._layout.counts)

    def forward(self, ids: Any) -> Tensor:
        """The rows `ids` as they are now, of shape `ids.shape + (embedding_dim,)`."""
        self._check_open()
        feature, device = self._reader.feature, self.device
        if not isinstance(ids, Tensor):
            ids = as_integers(ids, "ids")
        if not (self._requires_grad and torch.is_grad_enabled() and self.optimizer):
            return feature.read(ids, device=device)
        kept = as_integers(ids, "ids").copy()  # The caller may change them before the step.
        read = partial(feature.read, ids, device=device)
        anchor = torch.empty(0, requires_grad=True)
        rows: Tensor = Lookup.apply(anchor, read, flat_ids(kept), self._pending)  # type: ignore[no-untyped-call]
        return rows

    def prefetch(
        self, batches: Iterable[T], ids: Callable[[T], Any], lookahead: int = 16
    ) -> Iterator[T]:
        """Yields `batches` unchanged, once the rows `ids(batch)` and their state are cached.

        It only warms: `forward` still reads the rows as they are by then.
        """
        self._check_open()
        if lookahead < 0:
            raise ValueError(f"lookahead must not be negative, but is {lookahead}")
        return self._reader.prefetch(batches, ids, lookahead)

    def step(self) -> None:
        """What the optimizer's `step` does for this embedding."""
        self._check_open()
        optimizer, channel = self.optimizer, self._channel
        if optimizer is None:
            raise RuntimeError(f"{self.name} is frozen: it was built with no optimizer")
        gradients = Gradients.joined(self._pending, self.embedding_dim)
        if channel.size == 1:
            if self._pending:
                self._pending.clear()
                self._update(optimizer, gradients)
            return
        delivery = Delivery(gradients, self._layout)
        # Once this has returned, no rank is still reading the old rows.
        reports = channel.gather("step", (bool(self._pending), delivery.counts, optimizer.settings))
        had_gradients, counts, settings = zip(*reports, strict=True)
        channel.check_equal("the optimizer's settings", settings)
        self._pending.clear()
        if any(had_gradients):
            own = delivery.send(channel, list(counts))
            channel.together("step", lambda: self._update(optimizer, own))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._pending.clear()

    def requires_grad_(self, requires_grad: bool = True) -> Embedding:
        """Pauses or resumes training. A parent module's call reaches parameters only, not this."""
        self._requires_grad = requires_grad
        return self

    def assign(self, source: SourceLike) -> None:
        """Takes its rows from a floating-point table, and starts the optimizer's state afresh."""
        self._check_open()
        opened: list[Source] = []

        def check() -> None:
            opened.append(table := Source(source, writable=False))
            shape = self.num_embeddings, self.embedding_dim
            given = table.num_rows, *table.row_shape
            if given != shape or not table.dtype.is_floating_point:
                raise ValueError(
                    f"{self.name} needs floats of shape {shape}, not {table.dtype} {given}"
                )

        def take(name: str, rows: Ids, out: Tensor) -> None:
            if name == WEIGHT:
                copy_from(opened[0], int(rows[0]), out)
            else:
                out.fill_(self._first_state)

        self._channel.together("assign", check)
        self._channel.together("assign", lambda: self._rows.fill(take))
        self.steps = 0
        self._pending.clear()

    def save(self, path: PathLike, extra: Any = None) -> None:
        """Replaces the checkpoint in the folder `path`, wholly or not at all.

        The first rank's `extra`, such as the state dicts of the dense model, is part of it.
        """
        self._check_open()
        is_writer = self._layout.rank == self._layout.member
        checkpoint.save(self._channel, path, self._rows, is_writer, self._describe(), extra)

    def load(self, path: PathLike) -> Any:
        """Restores the rows and the optimizer from any world size. Returns the saved `extra`."""
        self._check_open()
        saved, extra = checkpoint.load(self._channel, path, self._rows, self._describe())
        self.steps = saved.steps
        self._pending.clear()
        if self.optimizer and saved.optimizer:
            self.optimizer.param_groups[0].update(saved.optimizer["settings"])
        return extra

    def stats(self) -> Stats:
        return self._reader.stats()

    def close(self) -> None:
        """Frees the rows. This rank goes on serving its share until all have called it."""
        if not self._closed:
            self._closed = True
            self._pending.clear()
            if self.optimizer:
                self.optimizer.embeddings.remove(self)
            self._reader.close()

    def __enter__(self) -> Embedding:
        return self

    def __exit__(self, *exception: object) -> None:
        if exception[0] is not None:  # The other ranks may never come to close it.
            self._channel.sever()
        self.close()

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.steps)

    def set_extra_state(self, state: Tensor) -> None:
        """A state dict has no rows. This keeps it from being mistaken for one that has."""
        if int(state) != self.steps:
            raise RuntimeError(
                f"the state dict is from step {int(state)} of {self.name}, which is at step "
                f"{self.steps}; its rows are saved by save(), so restore them with load() first"
            )

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an fs.Embedding cannot be copied or pickled; use its save() and load()")

    def _update(self, optimizer: SparseOptimizer, gradients: Gradients) -> None:
        self.steps += 1
        self._rows.apply(*gradients, optimizer.coefficients(self.steps, 1 / self._channel.size))

    @property
    def _first_state(self) -> float:
        return self.optimizer.initial_state if self.optimizer else 0.0

    def _describe(self) -> Description:
        optimizer = None
        if own := self.optimizer:
            optimizer = {"rule": own.rule, "state": own.state_names, "settings": own.settings}
        shape = int(self.num_embeddings), int(self.embedding_dim)
        return Description(*shape, self.steps, optimizer)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"{self.name} is closed")


def _check_arguments(rows: int, width: int, optimizer: object, std: float) -> None:
    if operator.index(rows) < 0 or operator.index(width) < 1:
        raise ValueError(f"an embedding cannot have {rows} rows of width {width}")
    if not (optimizer is None or isinstance(optimizer, SparseOptimizer)):
        raise TypeError(
            "optimizer must be fs.SparseSGD(), fs.SparseAdagrad(), fs.SparseAdam() or None, "
            f"not {optimizer!r}"
        )
    if not std >= 0:
        raise ValueError(f"std must not be negative, but is {std}")


def _room(
    budget: Budget, device: torch.device | None, shared: bool, directory: PathLike | None
) -> Room:
    card = open_device(device or CPU)
    if budget.gpu and shared:
        raise ValueError(
            "gpu_cache needs read_group_size=1: other ranks read an embedding's share from the host"
        )
    if budget.gpu and device is None:
        raise ValueError('gpu_cache needs a device, such as device="cuda"')
    gpu = budget.gpu_total(card) if card.is_gpu and not shared else 0
    return Room(budget.cpu_total(), gpu, device or CPU, cache_folder(directory))
