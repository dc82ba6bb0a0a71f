"""What PyG's node and link loaders share, on our pipeline, so that rows on disk are read ahead."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler
from torch_geometric.data.data import BaseData

from featstore.interop.pyg.data import as_data, attribute_names, take_features, with_graph_structure
from featstore.interop.pyg.order import ChosenEpochs
from featstore.interop.pyg.sampler import NeighborSampler
from featstore.interop.pyg.sources import StoreReader
from featstore.interop.pyg.stages import Assemble, Sample, transform_output
from featstore.interop.pyg.stores import FeatureStore
from featstore.pipeline.epochs import Epochs
from featstore.pipeline.loader import DataLoader
from featstore.pipeline.pipe import Pipe
from featstore.pipeline.stages import FetchFeature, Stage, Transform
from featstore.runtime.devices import CPU, DeviceLike
from featstore.sampling.items import ItemSet
from featstore.sampling.timeline import as_times
from featstore_kernels.random import derive_key

_WITHOUT_EFFECT = {
    *("persistent_workers", "pin_memory", "pin_memory_device", "prefetch_factor", "timeout"),
    *("multiprocessing_context", "in_order"),
}


class Loader(DataLoader, ABC):
    """A subclass calls `_open`, reads its seeds into `input_data`, and then calls `_start`."""

    input_data: Any
    neg_sampling: Any = None

    def __call__(self, index: Any) -> Any:
        """Returns the batch of the seeds at these positions. It leaves the epochs as they are."""
        epochs = self.datapipe.epochs
        self._calls += 1
        seed = derive_key(epochs.seed, "call", self._calls)
        self._follow_settings()
        (batch,) = Pipe(ChosenEpochs(self._items, [index], seed), self.datapipe.stages)
        return batch

    def __iter__(self) -> Iterator[Any]:
        self._follow_settings()
        return super().__iter__()

    def _open(self, data: Any, sampler: NeighborSampler) -> Any:
        """Returns the data with the graph's structure, from which PyG can work out the seeds."""
        if not isinstance(sampler, NeighborSampler):
            raise TypeError("neighbor_sampler must be featstore.interop.pyg's NeighborSampler")
        for method in ("sample_from_nodes", "sample_from_edges"):
            if getattr(type(sampler), method) is not getattr(NeighborSampler, method):
                raise TypeError(f"a sampler with its own {method} needs PyG's own loaders")
        if isinstance(data, tuple | list) and data[0] is data[1] and isinstance(data[0], BaseData):
            data = data[0]  # As a store, it would not list the attributes of its edges.
        self._sampler, self.data, self._domains, self._reader = sampler, data, {}, None
        if isinstance(data, tuple | list):
            features = data[0]._features() if isinstance(data[0], FeatureStore) else {}
            if not isinstance(data[0], FeatureStore):
                self._reader = StoreReader(data[0], sampler.graph)
            self.data = as_data(features, sampler.graph)
            self._domains = {name: key.domain for key, name in attribute_names(features).items()}
        return with_graph_structure(self.data, sampler.graph)

    def _start(
        self,
        seeds: Tensor,
        transform: Callable[[Any], Any] | None,
        transform_sampler_output: Callable[[Any], Any] | None,
        *,
        batch_size: int = 1,
        shuffle: bool = False,
        sampler: Any = None,
        batch_sampler: Any = None,
        drop_last: bool = False,
        num_workers: int = 0,
        generator: torch.Generator | None = None,
        device: DeviceLike | None = None,
        lookahead: int | Literal["auto"] = "auto",
        seed: int | None = None,
        **others: Any,
    ) -> None:
        for name, value in others.items():
            if value is not None and name not in _WITHOUT_EFFECT:
                raise NotImplementedError(f"{type(self).__name__} does not support {name}")
        self._check_inputs(len(seeds))
        if sampler is not None and shuffle:
            raise ValueError("a sampler chooses the order, so it cannot go with shuffle")
        if batch_sampler is not None and (
            batch_size != 1 or shuffle or drop_last or sampler is not None
        ):
            raise ValueError(
                "batch_sampler cannot go with batch_size, shuffle, sampler or drop_last"
            )
        self.batch_size = batch_size if batch_sampler is None else None
        if sampler is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self.sampler, self.batch_sampler, self.dataset = sampler, batch_sampler, range(len(seeds))
        self.transform, self.transform_sampler_output = transform, transform_sampler_output
        self._device = None if device is None else torch.device(device)
        self._options, self._calls = (num_workers, lookahead), 0
        self._items = ItemSet((seeds, self.dataset), ("seeds", "indexes"))
        if seed is None:
            seed = int(torch.randint(2**62, (), generator=generator))
        if batch_sampler is None:
            self._build(Epochs(self._items, batch_size, shuffle, drop_last, seed))
        else:
            self._build(ChosenEpochs(self._items, batch_sampler, seed))

    @abstractmethod
    def _check_inputs(self, count: int) -> None: ...

    def _check_sampler(self, **arguments: Any) -> None:
        for name, value in arguments.items():
            if value is not None and value != (own := getattr(self._sampler, name)):
                raise ValueError(
                    f"{name} is {value!r}, but the neighbor_sampler has {own!r}; give it to that"
                )

    def _check_length(self, name: str, values: Tensor | None, count: int) -> None:
        if values is not None and len(values) != count:
            raise ValueError(f"{name} has {len(values)} entries, for {count} seeds")

    def _check_times(self, name: str, count: int) -> None:
        if (times := self.input_data.time) is not None:
            if not self._sampler.is_temporal:
                raise ValueError(f"{name} needs a time_attr")
            self._check_length(name, times, count)
            as_times(times, name)

    @abstractmethod
    def _seed_describer(self) -> Callable[[Any, tuple[Any, ...]], None]:
        """Returns the function that adds a sampler output's `metadata` to a batch."""

    def _follow_settings(self) -> None:
        # Scripts add, delete and replace the attributes of `loader.data` between epochs.
        now = self._settings()
        if now.keys() != self._built.keys() or any(now[k] is not self._built[k] for k in now):
            self._build(self.datapipe.epochs)

    def _settings(self) -> dict[Any, Any]:
        """Returns what a script may replace, and the pipe is built from."""
        values = {(own._key, name): v for own in self.data.stores for name, v in own.items()}
        replaceable = "transform", "transform_sampler_output", "neg_sampling"
        return values | {name: getattr(self, name) for name in replaceable}

    def _build(self, epochs: Epochs) -> None:
        sampler, rest = self._sampler, with_graph_structure(self.data, self._sampler.graph)
        store, names = take_features(rest, sampler.graph, self._domains)
        with_edges = any(key.domain == "edge" for key in store)
        stages: list[Stage] = [Sample(sampler, self.input_data, self.neg_sampling, with_edges)]
        if self.transform_sampler_output:
            stages.append(Transform(partial(transform_output, self.transform_sampler_output)))
        last = Assemble(sampler, rest, names, self._reader, self._seed_describer(), self._device)
        stages += [last, FetchFeature(store, store.keys(), self._device or CPU)]
        pipe = Pipe(epochs, stages).transform(last.finish)
        super().__init__(pipe.transform(self.transform) if self.transform else pipe, *self._options)
        self._built = self._settings()

    def _with_epochs(self, epochs: Epochs) -> DataLoader:
        own = self.datapipe.epochs
        if not isinstance(own, ChosenEpochs):
            return super()._with_epochs(epochs)
        is_split = isinstance(getattr(own.batch_sampler, "sampler", None), DistributedSampler)
        split = None if is_split else epochs.split._replace(by_item=False)
        share = ChosenEpochs(self._items, own.batch_sampler, epochs.seed, split)
        share.set_epoch(epochs.next_epoch)
        return super()._with_epochs(share)
