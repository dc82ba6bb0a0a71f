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
from featstore.embedding.gradients import TableGradient
from featstore.embedding.initial_values import WEIGHT, RandomRows, copy_from
from featstore.embedding.optimizers import SparseOptimizer
from featstore.embedding.proxy import TensorProxy
from featstore.embedding.rows import OwnRows, Reader, RowBudgets
from featstore.embedding.state_dicts import OLD_STEPS_KEY, StateTensors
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
"""A table that does not fit takes this share of an "auto" budget. Others get the rest."""
_COMPARED_ROWS = 64
"""How many rows of a frozen table the ranks of DDP compare."""


class Embedding(torch.nn.Module):
    """`nn.Embedding(sparse=True)` in float32, across ranks and larger than memory if need be.

    Its one parameter, `anchor`, is empty, and its `.grad` stands for the gradient of the rows. So a
    parent's `zero_grad` and `requires_grad_`, clipping and `GradScaler` all reach the rows, but
    only `optimizer` updates them. `state_dict()` has the rows as `weight`.

    With a `group`, every rank must make these calls together: building it, `step`, `assign`,
    `save`, `load`, `load_state_dict`, `close`, and any use of the gradient's values.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The number of values in a row.
        optimizer: A `SparseSGD`, `SparseAdagrad` or `SparseAdam`, whose state is kept beside the
            rows and within the same budgets. None freezes the rows.
        std: The standard deviation of the normal distribution that the rows start from.
        seed: Fixes the starting rows, whatever the partition. By default it is drawn from the
            first rank's torch generator.
        cpu_cache: This rank's budget of host memory: bytes, a size such as "8GiB", or "auto" for a
            share of what is free. Rows that do not fit go to a working file.
        gpu_cache: The same for GPU memory. It needs `device`, and either no `group` or
            `read_group_size=1`.
        device: The device that rows are returned on. By default, the device of the ids.
        directory: The folder for the working file. By default `$FEATSTORE_CACHE_DIR`, or else
            `~/.cache/featstore`.
        group: The process group whose ranks train one table together.
        partition: How the rows are divided among the ranks of a reader group, as for `Feature`.
        read_group_size: How many ranks share one copy of the table, as for `Feature`.

    Attributes:
        anchor: The empty parameter. A frozen embedding has none.
        optimizer: The optimizer that it was built with.

    Raises:
        ValueError: If a size or `std` is out of range, if `gpu_cache` cannot be used, or if the
            ranks' arguments differ.
        TypeError: If `optimizer` is of another kind, such as one of torch's.
        OSError: If the working file cannot be made.

    Example:
        >>> embedding = fs.Embedding(1000, 2, fs.SparseSGD(lr=0.5), std=0)
        >>> embedding(torch.tensor([3, 3, 7])).sum().backward()
        >>> embedding.optimizer.step()
        >>> embedding([3, 7, 8]).detach()
        tensor([[-1.0000, -1.0000],
                [-0.5000, -0.5000],
                [ 0.0000,  0.0000]])
    """

    _anchor: Anchor | None = None
    """A second reference to `anchor`, which wrappers that replace parameters do not find."""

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
        self._budget = budget = Budget("auto", "auto")

        def describe() -> dict[str, Any]:
            _check_arguments(num_embeddings, embedding_dim, optimizer, std)
            self.device = None if device is None else torch.device(device)
            budget.resize(cpu_cache, gpu_cache)
            shape = int(num_embeddings), int(embedding_dim)
            rule = optimizer and (optimizer.rule, optimizer.settings)
            return {"the shape": shape, "the optimizer": rule, "std": std, "seed": seed}

        def place() -> None:
            shared = self._groups.group_size > 1
            moments = len(state_names)
            size = len(self._groups.rows) * 4 * int(embedding_dim) * (1 + moments)
            room = self._take_room(size, shared, directory)
            start = RandomRows(derive_key(first_seed), float(std), self._initial_state).fill
            self._rows = OwnRows(
                self._groups.rows, int(embedding_dim), moments, start, room, shared
            )

        with connecting(group) as communicator:
            communicator.agree("Embedding", describe)
            state_names = optimizer.state_names if optimizer else ()
            drawn = int(torch.randint(2**62, ())) if seed is None else operator.index(seed)
            first_seed = communicator.gather("Embedding", drawn)[0]
            self._groups = agree_on_partition(
                communicator, num_embeddings, partition, read_group_size, budget.most(HOST)
            )
            communicator.together("Embedding", place)
            self.state_tensors = StateTensors(
                self._rows, communicator, int(num_embeddings), state_names
            )
        self._communicator = communicator
        self._reader = Reader(self._rows, communicator, self._groups)
        self._reader.cache.name = self.name
        self._output_like = open_device(self.device or CPU).empty((0,), torch.float32)
        """An empty tensor with the dtype and the device that rows are returned in."""
        if optimizer:
            like = self._output_like
            gradient = TableGradient(int(embedding_dim), communicator, self._groups, like.device)
            self.anchor = vars(self)["_anchor"] = Anchor.create(self, gradient, like)
            optimizer.param_groups[0]["params"].append(self.anchor)
        registry.features.add(self)
        _watch_for_ddp()

    @property
    def steps(self) -> int:
        """The number of optimizer steps that had a gradient."""
        return self.state_tensors.steps

    @property
    def partition(self) -> list[int]:
        """The number of rows that each rank of a reader group owns."""
        return list(self._groups.counts)

    @untraced
    def forward(self, ids: Any) -> Tensor:
        """Return the rows `ids` as they are now. Call it as `embedding(ids)`.

        Args:
            ids: Row numbers of any shape, as a tensor, an array or a list.

        Returns:
            A new tensor of shape `ids.shape + (embedding_dim,)`. Its gradient is kept for the
            optimizer's next step.

        Raises:
            IndexError: If an id is negative, or not below `num_embeddings`.
            TypeError: If the ids are not integers.
            RuntimeError: If a wrapper such as FSDP has replaced `anchor`.
        """
        self._before_use()
        if not isinstance(ids, Tensor):
            ids = as_integers(ids, "ids")
        device = self.device or (ids.device if isinstance(ids, Tensor) else CPU)
        rows: Tensor
        if (
            (anchor := self._anchor) is not None
            and anchor.requires_grad
            and torch.is_grad_enabled()
        ):
            if self._parameters["anchor"] is not anchor:
                raise RuntimeError(
                    f"the parameter of {self.name} has been replaced, as FSDP does; leave the "
                    "embedding out of the wrapped model, and give it a group instead"
                )
            # The ids are copied, as the caller may change them before the step. The read takes
            # the copy too, so that ids on a GPU visit the host only once.
            on_host = as_integers(ids, "ids")
            read = partial(self._reader.cache.read, on_host, device)
            kept = on_host.astype(np.int64, order="C").ravel()
            rows = Lookup.apply(anchor, read, kept)  # type: ignore[no-untyped-call]
        else:
            rows = self._reader.cache.read(ids, device)
        return rows if (dtype := self._output_like.dtype) is torch.float32 else rows.to(dtype)

    def prefetch(
        self, batches: Iterable[T], ids: Callable[[T], Any], lookahead: int = 16
    ) -> Iterator[T]:
        """Cache the rows and optimizer state of later batches while you train on this one.

        It only warms the cache: `forward` still reads the rows as they are by then.

        Args:
            batches: Any iterable, such as a loader.
            ids: A function that returns the ids that a batch will look up.
            lookahead: How many batches to run ahead, at most. 0 turns it off.

        Returns:
            An iterator over the same batches, in the same order.

        Raises:
            ValueError: If `lookahead` is negative.

        Example:
            >>> embedding = fs.Embedding(1000, 4, fs.SparseAdam())
            >>> for ids in embedding.prefetch(torch.arange(1000).split(250), lambda ids: ids):
            ...     embedding(ids).sum().backward()
            ...     embedding.optimizer.step()
            >>> embedding.steps
            4
        """
        self._before_use()
        if lookahead < 0:
            raise ValueError(f"lookahead must not be negative, but is {lookahead}")
        return self._reader.prefetch(batches, ids, lookahead)

    def step(self) -> None:
        """Apply and discard this embedding's gradient, as its optimizer's `step` does for all.

        Raises:
            RuntimeError: If the embedding is frozen.
            OSError: If the working file fails. Some rows may then have taken the step.
        """
        refuse_tracers()
        self._before_use()
        optimizer, anchor, tensors = self.optimizer, self._anchor, self.state_tensors
        if optimizer is None or anchor is None:
            raise RuntimeError(f"{self.name} is frozen: it was built with no optimizer")
        gradient = anchor.gradient
        own = gradient.collect("step", gradient.is_distributed and optimizer.settings).rows
        needs_step = gradient.needs_step and not gradient.has_overflowed
        anchor.end_step()
        if needs_step:
            tensors.mark_changed(tensors.steps + 1)
            update = partial(self._rows.apply, *own, optimizer._coefficients(tensors.steps))
            self._communicator.together("step", update)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradient since the last step.

        Args:
            set_to_none: If False, the next step counts even without a new gradient, as in torch.
        """
        if self._anchor is not None:
            self._anchor.zero(set_to_none)

    @untraced
    def assign(self, source: SourceLike) -> None:
        """Replace all rows, and start the optimizer's state and the step count afresh.

        Args:
            source: A floating-point table of this embedding's shape, in any form that `Feature`
                takes. `checkpoint_files` and `wholegraph_files` return such sources.

        Raises:
            ValueError: If the source has another shape, or does not hold floats.

        Example:
            >>> embedding = fs.Embedding(3, 3, None)
            >>> embedding.assign(torch.eye(3))
            >>> embedding([1])
            tensor([[0., 1., 0.]])
        """
        self._before_use()
        opened: list[RowSource] = []

        def check() -> None:
            given = source.materialize("assign") if isinstance(source, TensorProxy) else source
            opened.append(table := RowSource(given, writable=False))
            shape = self.num_embeddings, self.embedding_dim
            found = table.num_rows, *table.row_shape
            if found != shape or not table.dtype.is_floating_point:
                described = table.row_type.describe(table.num_rows)
                raise ValueError(f"{self.name} needs floats of shape {shape}, not {described}")

        def take(name: str, rows: Ids, out: Tensor) -> None:
            if name == WEIGHT:
                copy_from(opened[0], int(rows[0]), out)
            else:
                out.fill_(self._initial_state)

        self._communicator.together("assign", check)
        self.state_tensors.mark_changed(self.steps)
        self._communicator.together("assign", lambda: self._rows.fill(take))
        self.state_tensors.mark_changed(0, is_assigned=True)
        self.zero_grad()

    @untraced
    def save(self, path: PathLike, extra: Any = None) -> None:
        """Write the rows and the optimizer's state as a checkpoint, wholly or not at all.

        Args:
            path: The checkpoint's folder, which all ranks must share. An older checkpoint in it is
                replaced.
            extra: Plain data and tensors to keep with it, such as the dense model's state dicts.
                The first rank's value is saved. This embedding's own tensors in it are not written
                twice, but refer to the checkpoint.

        Raises:
            TypeError: If `extra` holds anything but plain data and tensors.
            OSError: If a write fails. The older checkpoint then stays whole.

        Example:
            >>> trained, resumed = (fs.Embedding(10, 4, fs.SparseAdam()) for _ in range(2))
            >>> trained.save("checkpoint", extra={"epoch": 3})
            >>> resumed.load("checkpoint")
            {'epoch': 3}
            >>> torch.equal(resumed([5]), trained([5]))
            True
        """
        self._before_use()
        is_writer = self._groups.rank == self._groups.member
        checkpoint_id = checkpoint.new_id(self._communicator)
        contents = self._describe(), self.state_tensors.with_references(extra, checkpoint_id)
        checkpoint.save(self._communicator, checkpoint_id, path, self._rows, is_writer, *contents)
        self.state_tensors.mark_saved(checkpoint_id)

    @untraced
    def load(self, path: PathLike, *, grow: bool = False) -> Any:
        """Restore the rows, the step count, and the optimizer's state and settings.

        The checkpoint may come from any world size and partition.

        Args:
            path: The folder that `save` wrote.
            grow: Whether the embedding may have more rows than the checkpoint. Those stay as they
                are, with their optimizer state.

        Returns:
            The `extra` that was saved with it, with its tensors on the CPU.

        Raises:
            FileNotFoundError: If the folder has no checkpoint.
            CheckpointError: If the checkpoint is damaged, or is of another shape or kind of
                optimizer. No row has changed then.
        """
        self._before_use()
        saved, checkpoint_id, extra = checkpoint.load(
            self._communicator, path, self._rows, self._describe(), grow
        )
        self.state_tensors.mark_changed(saved.steps)
        self.state_tensors.checkpoint_ids.add(checkpoint_id)
        self.zero_grad()
        if self.optimizer and saved.optimizer:
            self.optimizer.param_groups[0].update(saved.optimizer["settings"])
        return extra

    def stats(self) -> Stats:
        """Return this rank's hits, traffic and memory.

        Returns:
            The same record as a feature's. `output_bytes` includes the buffers for gradients.
        """
        buffers = 0 if self._anchor is None else self._anchor.gradient.buffers.memory_bytes
        return self._reader.stats() + Stats(output_bytes=buffers)

    def close(self) -> None:
        """Free the rows and the working file, and leave the optimizer. A `with` block calls it.

        With a group, this rank goes on serving its rows until all ranks have called it.
        """
        if self._closed:
            return
        self.state_tensors.close()
        self._closed = True
        if self.optimizer and (anchor := self._anchor) is not None:
            anchor.gradient.discard(set_to_none=True)
            anchor.gradient.buffers.clear()
            group = self.optimizer.param_groups[0]
            group["params"] = [other for other in group["params"] if other is not anchor]
        try:
            self._reader.close()
        finally:
            for device in {HOST, self._rows.device}:
                self._budget.reserve(self, device, 0)

    def __enter__(self) -> Embedding:
        return self

    def __exit__(self, *exception: object) -> None:
        if exception[0] is not None:  # The other ranks may never come to close it.
            self._communicator.sever()
        self.close()

    def extra_repr(self) -> str:
        """Describe the table for `repr`.

        Returns:
            The number of rows and their width.
        """
        return f"{self.num_embeddings}, {self.embedding_dim}"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an fs.Embedding cannot be copied or pickled; use state_dict() or save()")

    @untraced
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._before_use()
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
        self._before_use()
        reports = missing_keys, unexpected_keys, error_msgs
        with self._without_anchor():
            super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *reports)
        key = prefix + WEIGHT if prefix + WEIGHT in state_dict else prefix + OLD_STEPS_KEY
        if key not in state_dict:
            missing_keys.append(prefix + WEIGHT)
            return
        unexpected_keys[:] = [other for other in unexpected_keys if other != key]
        try:
            self.state_tensors.check(key, state_dict[key])
        except ValueError as error:
            error_msgs.append(str(error))
        else:
            self.state_tensors.restore({WEIGHT: state_dict[key]})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Embedding:
        """Makes `to`, `half` and the like change the returned rows, and not the table itself."""
        like = fn(self._output_like.new_empty(1))
        if self.optimizer and like.is_cpu and like.is_shared():
            raise RuntimeError(f"processes cannot share {self.name} in this way; give it a group")
        if like.device != self._output_like.device:
            self.device = open_device(like.device).torch_device
        self._output_like = like.new_empty(0)
        if self._anchor is not None:
            self._anchor.data = self._output_like
        with self._without_anchor():
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    @contextlib.contextmanager
    def _without_anchor(self) -> Iterator[None]:
        """Hides the anchor, so that torch handles only the parameters that a subclass adds."""
        if (anchor := self._parameters.get("anchor")) is not None:
            self._parameters["anchor"] = None
        try:
            yield
        finally:
            if anchor is not None:
                self._parameters["anchor"] = anchor

    def _take_room(self, size: int, shared: bool, directory: PathLike | None) -> RowBudgets:
        """Reserves memory for `size` bytes of rows and state. Other "auto" budgets shrink."""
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
        if len(ranks) == 1 or ranks <= set(self._communicator.names):
            return
        if self.optimizer:
            raise RuntimeError(
                f"each rank of DDP would train its own copy of the fs.Embedding {path!r}. Build it "
                "with group=dist.group.WORLD, after init_process_group; in Lightning, in setup()"
            )
        ids = torch.arange(0, self.num_embeddings, self.num_embeddings // _COMPARED_ROWS + 1)
        total = self(ids).double().sum().item()
        with connecting(ddp.process_group) as communicator:
            communicator.agree(
                "DDP", lambda: {f"the rows of {path!r} (give it a seed or a group)": total}
            )
        communicator.leave()

    @property
    def _initial_state(self) -> float:
        """The value that the optimizer's state starts from."""
        settings = self.optimizer.settings if self.optimizer else {}
        return float(settings.get("initial_accumulator_value", 0.0))

    def _describe(self) -> checkpoint.Manifest:
        """Returns this table's manifest, with no parts."""
        optimizer = None
        if own := self.optimizer:
            optimizer = {"rule": own.rule, "state": own.state_names, "settings": own.settings}
        shape = int(self.num_embeddings), int(self.embedding_dim)
        return checkpoint.Manifest(*shape, self.steps, optimizer, parts=[])

    def _before_use(self) -> None:
        """Refuses a closed table, and takes in any edits that were made through a state dict."""
        if self._closed:
            raise ClosedError(f"{self.name} is closed")
        self.state_tensors.apply_edits()


@functools.cache
def _watch_for_ddp() -> None:
    """Registers a hook that notices DDP wrapping a model, as DDP does not tell the model."""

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
