"""Turns on the CUDA allocator's expandable segments, which irregular batches fragment less."""

from __future__ import annotations

import functools
import os
import re
import warnings

import torch

# Torch reads the first of these that is set, and ignores the others.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def enable_expandable_segments() -> bool:
    """Turn on the CUDA allocator's expandable segments, unless you have set them yourself.

    The first use of CUDA by a store or a loader calls this. It affects later allocations only, so
    call it yourself before building a model. Your other allocator settings are kept.

    Returns:
        Whether they are on.
    """
    return torch.cuda.is_available() and _enable_once()


@functools.cache
def _enable_once() -> bool:
    in_variables = [os.environ[name] for name in _VARIABLES if name in os.environ]
    getter = getattr(torch._C, "_accelerator_getAllocatorSettings", None)
    settings = (getter() if getter else "") or next(iter(in_variables), "")
    if _option(settings, "backend") not in (None, "native"):
        return False
    # A choice in a variable that torch ignores, or read too early, is still the user's.
    choices = (_option(text, "expandable_segments") for text in (settings, *in_variables))
    if (chosen := next(filter(None, choices), None)) not in (None, "True"):
        return False

    setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    setter = setter or torch.cuda.memory._set_allocator_settings
    added = "" if _option(settings, "expandable_segments") else "expandable_segments:True"
    setter(",".join(filter(None, [settings.strip(" ,"), added])))  # It resets what is left out.
    if chosen is None:
        variable = next((name for name in _VARIABLES if name in os.environ), _VARIABLES[0])
        warnings.warn(
            "featstore turned on the CUDA allocator's expandable segments. To turn them off, put "
            f"expandable_segments:False in {variable}; expandable_segments:True silences this.",
            stacklevel=3,
        )
    return True


def _option(settings: str, name: str) -> str | None:
    values = re.findall(rf"(?:^|,){name}:(\w+)", "".join(settings.split()))
    return values[-1] if values else None
