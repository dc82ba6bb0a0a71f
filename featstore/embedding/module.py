"""A trainable table over the same tiers and partitions as a feature."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from featstore.cache.budget import Amount, Budget
from featstore.cache.row_cache import ClosedError
from featstore.distributed.communicator import connecting
from featstore.distributed.partition import Partition, agree_on_partition
from featstore.dtypes import Ids
from featstore.embedding import checkpoint
from featstore.embedding.anchor import Anchor, Lookup
from featstore.embedding.gradients import Gradient
from featstore.embedding.manifest import Description
from featstore.embedding.optimizers import SparseOptimizer
from featstore.embedding.rows import OwnRows, Reader, RowBudgets
from featstore.embedding.stand_in import StandIn
from featstore.embedding.start import WEIGHT, Drawn, copy_from
from featstore.embedding.state_dicts import StateTensors
from featstore.ids import as_integers
from featstore.runtime import registry
from featstore.runtime.devices import CPU, HOST, Device, DeviceLike, open_device
from featstore.runtime.tracing import refuse_tracers, untraced
from featstore.stats import Stats
from featstore.storage.cache_folder import cache_folder
from featstore.storage.source import RowSource, SourceLike
from featstore_kernels.random import derive_key

T = TypeVar("T")
PathLike = str | os.PathLike[str]
_CACHE_PART = 3 / 4
"""Of what "auto" offers, for a table that does not fit. The rest is for other tables."""
_COMPARED_ROWS = 64
_STEPS_KEY = "_extra_state"
"""What the state dicts in checkpoints of release 0.2.0 have in place of the weight."""


class Embedding(torch.nn.Module):
    """`nn.Embedding(sparse=True)` in float32, across ranks and larger than memory if need be.

    Its one parameter, `anchor`, is empty, and its `.grad` stands for the gradient of the rows. So a
    parent's `zero_grad` and `requires_grad_`, clipping and `GradScaler` all reach them, but only
    `optimizer` updates them. With a `group`, building it, `step`, `assign`, `save`, `load`,
    `load_state_dict` and `close` are collective, and so is any use of the gradient's values.

    Args:
        optimizer: its state lives beside the rows, within the same budgets. None freezes them.
        std, seed: rows start normal, whatever the partition. By default the seed is drawn from
            the first rank's torch generator.
        cpu_cache, gpu_cache: this rank's budgets. The GPU's needs `device`, and no reader group.
        device: where rows come back. By default the device of `ids`.
        directory: for the working files of a table that does not fit.
        group, partition, read_group_size: as for `Feature`.
    """

    @untraced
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
        self._closed = False
        self._anchors: list[Anchor] = []
        """The parameter, if it trains. In a list, torch's wrappers cannot replace it."""
        self._budget = budget = Budget("auto", "auto")

        def describe() -> dict[str, Any]:
            _check_arguments(num_embeddings, embedding_dim, optimizer, std)
            self.device = None if device is None else torch.device(device)
            budget.resize(cpu_cache, gpu_cache)
            shape = int(num_embeddings), int(embedding_dim)
            rule = optimizer and (optimizer.rule, optimizer.settings)
            return {"the shape": shape, "the optimizer": rule, "std": std, "seed": seed}

        def place() -> None:
            shared = self._layout.group_size > 1
            moments = len(state_names)
            size = len(self._layout.rows) * 4 * int(embedding_dim) * (1 + moments)
            room = self._take_room(size, shared, directory)
            start = Drawn(derive_key(first_seed), float(std), self._first_state).fill
            self._rows = OwnRows(
                self._layout.rows, int(embedding_dim), moments, start, room, shared
            )

        with connecting(group) as channel:
            channel.agree("Embedding", describe)
            state_names = optimizer.state_names if optimizer else ()
            drawn = int(torch.randint(2**62, ())) if seed is None else operator.index(seed)
            first_seed = channel.gather("Embedding", drawn)[0]
            self._layout = agree_on_partition(
                channel, num_embeddings, partition, read_group_size, budget.most(HOST)
            )
            channel.together("Embedding", place)
            self.state_tensors = StateTensors(self._rows, channel, int(num_embeddings), state_names)
        self._channel = channel
        self._reader = Reader(self._rows, channel, self._layout)
        self._reader.cache.name = self.name
        self._like = open_device(self.device or CPU).empty((0,), torch.float32)
        """Has the dtype and the device that `to` has asked for."""
        if optimizer:
            gradient = Gradient(int(embedding_dim), channel, self._layout)
            self.anchor = Anchor.of(self, gradient, self._like)
            self._anchors.append(self.anchor)
            optimizer.attach(self.anchor)
        registry.features.add(self)
        _watch_for_ddp()

    @property
    def steps(self) -> int:
        """The optimizer steps that had a gradient."""
        return self.state_tensors.steps

    @property
    def partition(self) -> list[int]:
        return list(self._layout.counts)

    @untraced
    def forward(self, ids: Any) -> Tensor:
        """The rows `ids` as they are now, of shape `ids.shape + (embedding_dim,)`."""
        self._prepare()
        if not isinstance(ids, Tensor):
            ids = as_integers(ids, "ids")
        read = partial(self._reader.read, ids, self.device)
        rows: Tensor
        if self._anchors and (anchor := self._anchors[0]).requires_grad and torch.is_grad_enabled():
            if self._parameters["anchor"] is not anchor:
                raise RuntimeError(
                    f"the parameter of {self.name} has been replaced, as FSDP does; leave the "
                    "embedding out of the wrapped model, and give it a group instead"
                )
            # A copy, as the caller may change them before the step.
            kept = as_integers(ids, "ids").astype(np.int64, order="C").ravel()
            rows = Lookup.apply(anchor, read, kept)  # type: ignore[no-untyped-call]
        else:
            rows = read()
        return rows if (dtype := self._like.dtype) is torch.float32 else rows.to(dtype)

    def prefetch(
        self, batches: Iterable[T], ids: Callable[[T], Any], lookahead: int = 16
    ) -> Iterator[T]:
        """Yields `batches` unchanged, once the rows `ids(batch)` and their state are cached.

        It only warms: `forward` still reads the rows as they are by then.
        """
        self._prepare()
        if lookahead < 0:
            raise ValueError(f"lookahead must not be negative, but is {lookahead}")
        return self._reader.prefetch(batches, ids, lookahead)

    def step(self) -> None:
        """What the optimizer's `step` does for this embedding."""
        refuse_tracers()
        self._prepare()
        optimizer, tensors = self.optimizer, self.state_tensors
        if optimizer is None:
            raise RuntimeError(f"{self.name} is frozen: it was built with no optimizer")
        gradient = (anchor := self._anchors[0]).gradient
        own = gradient.collect("step", gradient.is_shared and optimizer.settings)
        is_due = gradient.is_due and not gradient.has_overflowed
        anchor.end_step()
        if is_due:
            tensors.mark_changed(tensors.steps + 1)
            update = partial(self._rows.apply, *own, optimizer.coefficients(tensors.steps))
            self._channel.together("step", update)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for anchor in self._anchors:
            anchor.zero(set_to_none)

    @untraced
    def assign(self, source: SourceLike) -> None:
        """Takes its rows from a floating-point table, and starts the optimizer's state afresh."""
        self._prepare()
        opened: list[RowSource] = []

        def check() -> None:
            given = source.resolve("assign") if isinstance(source, StandIn) else source
            opened.append(table := RowSource(given, writable=False))
            shape = self.num_embeddings, self.embedding_dim
            found = table.num_rows, *table.row_shape
            if found != shape or not table.dtype.is_floating_point:
                raise ValueError(
                    f"{self.name} needs floats of shape {shape}, not {table.dtype} {found}"
                )

        def take(name: str, rows: Ids, out: Tensor) -> None:
            if name == WEIGHT:
                copy_from(opened[0], int(rows[0]), out)
            else:
                out.fill_(self._first_state)

        self._channel.together("assign", check)
        self.state_tensors.mark_changed(self.steps)
        self._channel.together("assign", lambda: self._rows.fill(take))
        self.state_tensors.mark_changed(0, is_assigned=True)
        self.zero_grad()

    @untraced
    def save(self, path: PathLike, extra: Any = None) -> None:
        """Replaces the checkpoint in the folder `path`, wholly or not at all.

        The first rank's `extra`, such as the state dicts of the dense model, is part of it. The
        embedding's own tensors in those are not written twice, but refer to the checkpoint.
        """
        self._prepare()
        is_writer = self._layout.rank == self._layout.member
        checkpoint_id = checkpoint.new_id(self._channel)
        contents = self._describe(), self.state_tensors.with_references(extra, checkpoint_id)
        checkpoint.save(self._channel, checkpoint_id, path, self._rows, is_writer, *contents)
        self.state_tensors.mark_saved(checkpoint_id)

    @untraced
    def load(self, path: PathLike) -> Any:
        """Restores the rows and the optimizer from any world size. Returns the saved `extra`."""
        self._prepare()
        saved, checkpoint_id, extra = checkpoint.load(
            self._channel, path, self._rows, self._describe()
        )
        self.state_tensors.mark_loaded(checkpoint_id, saved.steps)
        self.zero_grad()
        if self.optimizer and saved.optimizer:
            self.optimizer.param_groups[0].update(saved.optimizer["settings"])
        return extra

    def stats(self) -> Stats:
        buffers = sum(anchor.gradient.memory_bytes for anchor in self._anchors)
        return self._reader.stats() + Stats(output_bytes=buffers)

    def close(self) -> None:
        """Frees the rows. This rank goes on serving its share until all have called it."""
        if self._closed:
            return
        self.state_tensors.close()
        self._closed = True
        for anchor in self._anchors:
            anchor.gradient.close()
            if self.optimizer:
                self.optimizer.detach(anchor)
        try:
            self._reader.close()
        finally:
            for device in {HOST, self._rows.device}:
                self._budget.reserve(self, device, 0)

    def __enter__(self) -> Embedding:
        return self

    def __exit__(self, *exception: object) -> None:
        if exception[0] is not None:  # The other ranks may never come to close it.
            self._channel.sever()
        self.close()

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an fs.Embedding cannot be copied or pickled; use state_dict() or save()")

    @untraced
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._prepare()
        destination[prefix + WEIGHT] = self.state_tensors.get(WEIGHT)
        with self._without_anchor():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    @untraced
    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        self._prepare()
        reports = missing_keys, unexpected_keys, error_msgs
        with self._without_anchor():
            super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *reports)
        key = next(
            (key for key in (prefix + WEIGHT, prefix + _STEPS_KEY) if key in state_dict), None
        )
        if key is None:
            missing_keys.append(prefix + WEIGHT)
            return
        unexpected_keys[:] = [other for other in unexpected_keys if other != key]
        try:
            if key.endswith(_STEPS_KEY):
                self.state_tensors.check_step_count(key, state_dict[key])
                return
            self.state_tensors.check(key, state_dict[key])
        except ValueError as error:
            error_msgs.append(str(error))
        else:
            self.state_tensors.restore({WEIGHT: state_dict[key]})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Embedding:
        """`to` and its kin say where and as what rows come back. The table stays as it is."""
        like = fn(self._like.new_empty(1))
        if self._anchors and like.is_cpu and like.is_shared():
            raise RuntimeError(f"processes cannot share {self.name} in this way; give it a group")
        if like.device != self._like.device:
            self.device = open_device(like.device).torch_device
        self._like = like.new_empty(0)
        for anchor in self._anchors:
            anchor.data = self._like
        with self._without_anchor():
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    @contextlib.contextmanager
    def _without_anchor(self) -> Iterator[None]:
        """For torch's own handling of whatever a subclass has added."""
        if (anchor := self._parameters.get("anchor")) is not None:
            self._parameters["anchor"] = None
        try:
            yield
        finally:
            if anchor is not None:
                self._parameters["anchor"] = anchor

    def _take_room(self, size: int, shared: bool, directory: PathLike | None) -> RowBudgets:
        """The budgets for `size` bytes of rows and state. Other "auto" budgets give way to them."""
        budget, card = self._budget, open_device(self.device or CPU)
        if budget.gpu and shared:
            raise ValueError(
                "gpu_cache needs read_group_size=1: other ranks read an embedding's share from "
                "the host"
            )
        if budget.gpu and self.device is None:
            raise ValueError('gpu_cache needs a device, such as device="cuda"')

        def take(device: Device, amount: int | None) -> int:
            most = budget.most(device)
            if amount is None and size > most:
                most = int(_CACHE_PART * most)
            budget.reserve(self, device, min(size, most))
            return most

        gpu = take(card, budget.gpu) if card.is_gpu and not shared else 0
        cpu = 0 if 0 < size <= gpu else take(HOST, budget.cpu)
        return RowBudgets(cpu, gpu, self.device or CPU, cache_folder(directory))

    def _join_ddp(self, ddp: Any, path: str) -> None:
        """Keeps DDP from averaging the anchor, and checks that the ranks have one table."""
        ddp.parameters_to_ignore.update({f"{path}.anchor", f"{path}.anchor".lstrip(".")})
        ranks = set(dist.get_process_group_ranks(ddp.process_group))
        if len(ranks) == 1 or ranks <= set(self._channel.names):
            return
        if self.optimizer:
            raise RuntimeError(
                f"each rank of DDP would train its own copy of the fs.Embedding {path!r}. Build it "
                "with group=dist.group.WORLD, after init_process_group; in Lightning, in setup()"
            )
        ids = torch.arange(0, self.num_embeddings, self.num_embeddings // _COMPARED_ROWS + 1)
        total = self(ids).double().sum().item()
        with connecting(ddp.process_group) as channel:
            channel.agree(
                "DDP", lambda: {f"the rows of {path!r} (give it a seed or a group)": total}
            )
        channel.leave()

    @property
    def _first_state(self) -> float:
        return self.optimizer.initial_state if self.optimizer else 0.0

    def _describe(self) -> Description:
        optimizer = None
        if own := self.optimizer:
            optimizer = {"rule": own.rule, "state": own.state_names, "settings": own.settings}
        shape = int(self.num_embeddings), int(self.embedding_dim)
        return Description(*shape, self.steps, optimizer)

    def _prepare(self) -> None:
        """Before any use of the rows."""
        if self._closed:
            raise ClosedError(f"{self.name} is closed")
        self.state_tensors.apply_edits()


@functools.cache
def _watch_for_ddp() -> None:
    """DDP tells a module nothing, but torch reports when it takes one as its child."""

    def on_new_child(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        if isinstance(parent, torch.nn.parallel.DistributedDataParallel) and child is not None:
            for path, module in child.named_modules(remove_duplicate=False):
                if isinstance(module, Embedding):
                    module._join_ddp(parent, path)

    torch.nn.modules.module.register_module_module_registration_hook(on_new_child)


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
