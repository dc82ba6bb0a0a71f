"""The card under test, or at toy size the tests' stand-in for CUDA."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from bench.harness import Run

if TYPE_CHECKING:
    from featstore.runtime.devices import Device

TOY_SCALE = 0.001


def is_toy(run: Run) -> bool:
    return run.scale == TOY_SCALE


def variables(run: Run) -> dict[str, str]:
    """The environment of a child: a toy run sees no card, and a real one no interpreter."""
    always = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    if is_toy(run):
        return always | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    return always | {"TRITON_INTERPRET": "0"}


def measure(run: Run, function: Any, env: dict[str, str] | None = None, **arguments: Any) -> Any:
    """`run.measure` in that environment, with the further argument `toy`."""
    return run.measure(function, env=variables(run) | (env or {}), toy=is_toy(run), **arguments)


def target(run: Run, name: str, value: float, at_least: float) -> None:
    """The interpreter's timings can neither meet a target nor miss it."""
    if not is_toy(run):
        run.target(name, value, at_least=at_least)


@contextlib.contextmanager
def open_card(toy: bool) -> Iterator[Device]:
    from featstore.runtime.devices import open_device

    with contextlib.ExitStack() as stack:
        if toy:
            from tests.support.cuda import simulated_cuda

            stack.enter_context(simulated_cuda())
        yield open_device(torch.device("cuda"))


def describe() -> dict[str, Any] | None:
    if not torch.cuda.is_available():
        return None
    properties = torch.cuda.get_device_properties(0)
    return {
        "name": properties.name,
        "memory_bytes": properties.total_memory,
        "architecture": f"sm_{properties.major}{properties.minor}",
        "multiprocessors": properties.multi_processor_count,
        "cuda": torch.version.cuda,
    }
