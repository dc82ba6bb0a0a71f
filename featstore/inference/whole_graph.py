"""`infer`: checks its arguments, and keeps each step's output in memory or in a file."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from featstore.cache.budget import Amount, Budget
from featstore.feature import Feature
from featstore.inference.steps import Resources, Step, split_into_steps
from featstore.inference.trial import Shapes, try_step
from featstore.runtime.devices import CPU, HOST, DeviceLike
from featstore.sampling.topology import Topology
from featstore.sampling.types import Kind, as_given, by_type
from featstore.storage.atomic import Draft, drafting, sync_path

_LEAST_MEMORY = 1 << 20
_MOST_SCAN_CACHE = 64 << 20  # A pass uses no cached row, but its staging comes out of the cache.


def infer(
    layers: Iterable[Any],
    graph: Topology,
    features: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    cpu_cache: Amount = "auto",
    device: DeviceLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Any:
    """Compute a model's output for every node, one layer at a time and with all neighbours.

    Args:
        layers: The model's parts, in order. Each is a PyG layer, `layer(x, edge_index)`, a DGL
            layer, `layer(graph, x)`, or a function of rows, such as `torch.relu`. Modules are
            copied, and run in evaluation mode.
        graph: The graph.
        features: The input, as a `Feature` or a source of one. For a typed graph, a dict of them
            by node type.
        path: A `.npy` file for the result, which appears once it is complete. The layers before
            the last use temporary files beside it. For a typed graph it is a folder of its own,
            with a file for each node type. Without a path, all outputs are held in memory.
        cpu_cache: The memory to work in, as for `Feature`. A `Feature` that is given as the input
            keeps its own budget.
        device: Where the layers run. By default, where their parameters are.
        overwrite: Whether to replace an earlier result.
        progress: Whether to show a progress bar.

    Returns:
        A `Feature` with a row for each node, or for a typed graph a dict of them by node type.

    Raises:
        FileExistsError: If a result exists and `overwrite` is not set, or the path holds
            anything else.
        ValueError: If the features do not fit the graph, or a layer would not give what it gives
            on the whole graph. Both are checked before the work begins.

    Example:
        >>> def add_neighbors(x, edge_index):
        ...     return x.index_add(0, edge_index[1], x[edge_index[0]])
        >>> graph = fs.Graph.from_edges([0, 1], [1, 2])
        >>> x = torch.tensor([[1.0], [2.0], [-4.0]])
        >>> fs.infer([add_neighbors, torch.relu], graph, x, "out.npy", progress=False).read()
        tensor([[1.],
                [3.],
                [0.]])
    """
    from tqdm.auto import tqdm  # Importing featstore does not load it.

    if not isinstance(graph, Topology):
        raise TypeError(f"expected an fs.Graph, not {type(graph).__name__}")
    if not isinstance(layers, Iterable):
        raise TypeError(f"layers is a list of a model's parts, not a {type(layers).__name__}")
    layers, budget = list(layers), Budget(cpu_cache, "auto")
    with contextlib.ExitStack() as stack, torch.no_grad():
        given = by_type(features)
        inputs = {
            kind: own if isinstance(own, Feature) else stack.enter_context(Feature(own))
            for kind, own in given.items()
        }
        _check_features(inputs, graph)
        shapes: Shapes = {kind: feature.size() for kind, feature in inputs.items()}
        plan = []
        for step in split_into_steps(layers):
            step, shapes = try_step(step, graph, shapes)
            plan.append((step, shapes))

        draft = None
        if path is not None:
            draft = stack.enter_context(drafting(Path(path).expanduser().resolve()))
            _check_target(draft.target, graph, overwrite)
        scratch = draft.scratch if draft else None

        # An "auto" budget leaves half of the pool to the input's cache.
        memory = max(budget.most(HOST) // (2 if budget.cpu is None else 1), _LEAST_MEMORY)
        budget.reserve(budget, HOST, memory)
        stack.callback(budget.reserve, budget, HOST, 0)
        resources = _resources(layers, inputs, device, memory)
        total = sum(graph.node_counts[kind] for _, own in plan for kind in own)
        bar = stack.enter_context(tqdm(total=total, unit=" nodes", disable=not progress))
        ours = [own for kind, own in inputs.items() if own is not given[kind]]
        for number, (step, shapes) in enumerate(plan, start=1):
            bar.set_description(f"layer {number} of {len(plan)}")
            cached = min(memory // 8, _MOST_SCAN_CACHE) if step.accumulates else memory // 2
            for feature in ours:
                feature.resize(cached // len(ours))
            left = resources._replace(memory=memory - cached * bool(ours))
            outputs = _run(
                step, graph, inputs, shapes, left, scratch and scratch / str(number), bar
            )
            for feature in ours:
                feature.close()
            for file in scratch.glob(f"{number - 1}.*") if scratch else ():
                file.unlink()
            if number < len(plan):
                inputs = {kind: stack.enter_context(Feature(own)) for kind, own in outputs.items()}
                ours = list(inputs.values())
        if draft:
            outputs = _publish(outputs, draft)
    return as_given({kind: Feature(own, cpu_cache) for kind, own in outputs.items()})


def _resources(
    layers: list[Any], inputs: Mapping[Kind, Feature], device: DeviceLike | None, memory: int
) -> Resources:
    """Rows take the parameters' dtype. A model with none gets float32, or the input's float64."""
    owners = (getattr(part, "__self__", part) for part in layers)  # A method has its module's.
    modules = torch.nn.ModuleList(owner for owner in owners if isinstance(owner, torch.nn.Module))
    dtype = functools.reduce(torch.promote_types, [f.dtype for f in inputs.values()], torch.float32)
    weight = next(modules.parameters(), torch.empty(0, dtype=dtype, device=CPU))
    return Resources(
        torch.device(weight.device if device is None else device), weight.dtype, memory
    )


def _run(
    step: Step,
    graph: Topology,
    inputs: Mapping[Kind, Feature],
    shapes: Shapes,
    resources: Resources,
    stem: Path | None,
    bar: Any,
) -> dict[Kind, Any]:
    """Returns each node type's output: a file whose name starts with `stem`, or else a tensor."""
    sources: dict[Kind, Any] = {}
    writers: dict[Kind, Feature] = {}
    with contextlib.ExitStack() as stack:

        def begin(kind: Kind, dtype: torch.dtype) -> None:
            shape = graph.node_counts[kind], *shapes[kind]
            if stem is None:
                sources[kind] = torch.empty(shape, dtype=dtype, device=CPU)
                writer = Feature(sources[kind], 0, 0)
            else:
                sources[kind] = stem.with_suffix(f".{len(sources)}.npy")
                writer = Feature.create(sources[kind], shape, dtype, cpu_cache=0, gpu_cache=0)
            writers[kind] = stack.enter_context(writer)

        pieces = step.copied_to(resources.device).run(graph, inputs, list(shapes), resources)
        for kind, nodes, rows in pieces:
            if kind not in writers:
                begin(kind, rows.dtype)
            writers[kind].update(rows.cpu(), torch.arange(nodes.start, nodes.stop))
            bar.update(len(nodes))
        for kind in shapes.keys() - writers.keys():  # These types have no nodes.
            begin(kind, resources.dtype)
    return sources


def _check_target(target: Path, graph: Topology, overwrite: bool) -> None:
    """A result takes the target's place, so only an earlier result may be there."""
    if None not in graph.node_counts and target.is_dir():
        found, names = list(target.iterdir()), {f"{kind}.npy" for kind in graph.node_counts}
        if os.path.ismount(target) or any(file.name not in names for file in found):
            raise FileExistsError(f"{target} is not a result's own folder; name a new one in it")
    elif None not in graph.node_counts and target.exists():
        raise FileExistsError(f"{target} is a file, but a typed graph's result is a folder")
    else:
        found = [target] if target.exists() else []
    for file in found:
        if not (overwrite and file.is_file()):
            raise FileExistsError(f"{file} exists; overwrite=True replaces a file")


def _publish(files: Mapping[Kind, Path], draft: Draft) -> dict[Kind, Path]:
    """Moves the files to the target together, so that no kill leaves old and new types mixed."""
    if None in files:
        files[None].replace(draft.target)
        sync_path(draft.target.parent)
        return {None: draft.target}
    for kind, file in files.items():
        file.rename(draft.folder / f"{kind}.npy")
    draft.publish()
    return {kind: draft.target / f"{kind}.npy" for kind in files}


def _check_features(features: Mapping[Kind, Feature], graph: Topology) -> None:
    if not features or not features.keys() <= graph.node_counts.keys():
        raise ValueError(
            "give one feature for an untyped graph, and else a dict of them by node type; the "
            f"graph has the types {list(graph.node_counts)}, and the features {list(features)}"
        )
    for kind, feature in features.items():
        if len(feature) != graph.node_counts[kind]:
            raise ValueError(
                f"{feature.name} has {len(feature)} rows, but {kind or 'the graph'} has "
                f"{graph.node_counts[kind]} nodes"
            )
