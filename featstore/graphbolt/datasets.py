"""GraphBolt's datasets, opened by `open_dataset`."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from featstore.datasets import open_dataset


class OnDiskDataset:
    """After `load()`, it has `graph`, `feature`, `tasks`, `all_nodes_set` and `dataset_name`.

    Nothing is written to the folder, and the graph is derived again whenever its files change.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        include_original_edge_id: bool = False,
        force_preprocess: bool | None = None,
        auto_cast_to_optimal_dtype: bool = True,
    ) -> None:
        self._path, self._edge_ids = Path(path).expanduser(), include_original_edge_id

    @cached_property
    def yaml_data(self) -> Any:
        """`metadata.yaml`. Scripts edit its `in_memory`, which the budgets decide here."""
        return self._read_yaml()

    def load(self, tasks: str | list[str] | None = None) -> OnDiskDataset:
        if "yaml_data" in vars(self) and _essence(self.yaml_data) != _essence(self._read_yaml()):
            raise NotImplementedError("of yaml_data, only in_memory may change; edit the file")
        dataset = open_dataset(self._path, undirected=False, edge_ids=self._edge_ids)
        names = [task.metadata.get("name") for task in dataset.tasks]
        wanted = names if tasks is None else [tasks] if isinstance(tasks, str) else tasks
        if unknown := set(wanted) - set(names):
            raise ValueError(f"no task {unknown.pop()!r}; the dataset has {names}")
        self.tasks = [task for task in dataset.tasks if task.metadata.get("name") in wanted]
        self.dataset_name, self.all_nodes_set = dataset.dataset_name, dataset.all_nodes_set
        self.graph, self.feature = dataset.graph, dataset.feature
        # GraphBolt numbers types alphabetically, and a tensor of fanouts goes by those numbers.
        self.graph.relations = _by_name(self.graph.relations)
        self.graph.node_counts = _by_name(self.graph.node_counts)
        return self

    def _read_yaml(self) -> Any:
        return yaml.safe_load((self._path / "metadata.yaml").read_bytes())


class BuiltinDataset(OnDiskDataset):
    """One of DGL's datasets, already unpacked under `root`. Nothing is downloaded."""

    def __init__(self, name: str, root: str | os.PathLike[str] = "datasets") -> None:
        folders = [Path(root, own).expanduser() for own in (f"{name}-seeds", name)]
        found = next((folder for folder in folders if folder.is_dir()), None)
        if found is None:
            raise FileNotFoundError(
                f"neither {folders[0]} nor {folders[1]} exists, and featstore downloads nothing: "
                "unpack the dataset there"
            )
        super().__init__(found)


def _by_name(typed: dict[Any, Any]) -> dict[Any, Any]:
    return {kind: typed[kind] for kind in sorted(typed)}


def _essence(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _essence(item) for key, item in value.items() if key != "in_memory"}
    return list(map(_essence, value)) if isinstance(value, list) else value
