"""The base of the stages that users write as classes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import IterDataPipe

from featstore.pipeline.pipe import Pipe


class MiniBatchTransformer(Pipe, IterDataPipe[Any]):
    """A pipe with one more stage, which replaces each batch by `transformer(batch)`.

    torch's `@functional_datapipe("name")` makes a subclass a method of every pipe.

    Args:
        datapipe: The pipe so far.
        transformer: The function to apply. With None, no stage is added.

    Raises:
        TypeError: If `datapipe` is not a pipe.
    """

    def __init__(self, datapipe: Pipe, transformer: Callable[[Any], Any] | None = None) -> None:
        pipe = checked_pipe(datapipe)
        if transformer is not None:
            pipe = pipe.transform(transformer)
        Pipe.__init__(self, pipe.epochs, pipe.stages)


def checked_pipe(datapipe: object) -> Pipe:
    if not isinstance(datapipe, Pipe):
        raise TypeError(
            f"expected a pipe that starts with an ItemSampler, not {type(datapipe).__name__}"
        )
    return datapipe
