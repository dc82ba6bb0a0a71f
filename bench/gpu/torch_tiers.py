"""The baseline of the training benchmark: three tiers in plain torch."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

import featstore as fs
from featstore.sampling.minibatch import map_tensors


class TorchTiers:
    """The most sampled rows on the GPU, the next in host memory, and the rest in a mapped file.

    It is treated generously: its index and staging are outside its budgets, and so are the pages
    of the file that it touches, until `unmap_pages`.
    """

    def __init__(
        self,
        path: Path,
        profile: Iterable[fs.MiniBatch],
        cpu_cache: int,
        gpu_cache: int,
        device: torch.device,
    ) -> None:
        header = np.load(path, mmap_mode="r")
        with path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._file = torch.frombuffer(self._mapping, dtype=torch.float32, offset=header.offset)
        self._file = self._file.view(header.shape)
        self._device = device
        self._stream = torch.cuda.Stream(device)

        counts = torch.zeros(len(self._file), dtype=torch.int32)
        for batch in profile:
            counts[batch.input_nodes] += 1
        on_gpu, on_cpu = (budget // header[0].nbytes for budget in (gpu_cache, cpu_cache))
        on_cpu = min(on_cpu, len(counts) - on_gpu)
        ranking = counts.topk(on_gpu + on_cpu).indices
        # In file order, so that the kernel's read-ahead helps to load them.
        hot = torch.cat([part.sort().values for part in ranking.split([on_gpu, on_cpu])])
        self._slots = torch.full((len(counts),), -1)
        self._slots[hot] = torch.arange(len(hot))
        self._gpu_rows = self._file[hot[:on_gpu]].to(device)
        self._cpu_rows = self._file[hot[on_gpu:]]
        self._mapping.madvise(mmap.MADV_RANDOM)

    def unmap_pages(self) -> None:
        """Lets the page cache be dropped."""
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def fetch(self, batch: fs.MiniBatch) -> fs.MiniBatch:
        """Add features and move to the device, on a side stream. Meant for background threads."""
        ids = batch.input_nodes
        slots = self._slots[ids]
        (from_cpu,) = torch.where(slots >= len(self._gpu_rows))
        (from_disk,) = torch.where(slots < 0)
        positions = torch.cat([from_cpu, from_disk])
        staged = torch.empty(len(positions), self._file.shape[1], pin_memory=True)
        cached, read = staged.split([len(from_cpu), len(from_disk)])
        torch.index_select(self._cpu_rows, 0, slots[from_cpu] - len(self._gpu_rows), out=cached)
        # This takes its page faults on all of torch's threads.
        torch.index_select(self._file, 0, ids[from_disk], out=read)

        with torch.cuda.stream(self._stream):
            batch = batch.to(self._device)
            gpu_slots = slots.to(self._device).clamp_(0, len(self._gpu_rows) - 1)
            rows = self._gpu_rows.index_select(0, gpu_slots)
            rows.index_copy_(0, positions.to(self._device), staged.to(rows, non_blocking=True))
        batch.node_features = {"feat": rows}
        self._stream.record_event().synchronize()
        map_tensors(batch, self._lend_to_training)
        return batch

    def _lend_to_training(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor.record_stream(torch.cuda.default_stream(self._device))
        return tensor
