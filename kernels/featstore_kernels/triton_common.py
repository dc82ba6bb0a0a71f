"""What several Triton kernels share: their launcher, a binary search, and the tiling of sums."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import triton
import triton.language as tl
from triton.runtime import JITFunction, driver

# With one warp, a program waits at no barrier, and for no other warp's longer sums.
_WARPS = 1
_TILE_VALUES = 8 * 32 * _WARPS
_WIDEST_TILE = 256
_TALLEST_TILE = 32 * _WARPS

# Threads that miss Triton's cache together each compile the kernel. It keeps one copy, and unloads
# the others as soon as their launch returns, when they may still be queued.
_compiling = threading.RLock()
_NO_PROFILER = None, None, None  # A launch's description for Triton's own hooks, and those two.


def gpu_kernel(do_not_specialize: Sequence[str] = ()) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit` for a kernel that the host launches, as `kernel[(programs,)](...)`.

    Give its tensors and Python numbers by position, and then its constants and options by name.
    """

    def decorate(function: Callable[..., None]) -> Any:
        kernel = triton.jit(function, do_not_specialize=list(do_not_specialize))
        is_interpreted = not isinstance(kernel, JITFunction)
        return kernel if is_interpreted else CachedLauncher(kernel)

    return decorate


class CachedLauncher:
    """Goes through Triton's dispatch once for each form of a kernel, and then straight to its code.

    A form is all that Triton compiles for: the card, the constants, the arguments' types, and
    whether each specialised argument is 1 or a multiple of 16.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._specialized = [not parameter.do_not_specialize for parameter in kernel.params]
        self._forms: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        return partial(self._launch, *grid)

    def _launch(self, programs: int, *args: Any, **constants: Any) -> None:
        active = driver.active
        card = active.get_current_device()
        # This is one expression, as a function for each argument would double a launch's cost.
        traits = [
            (-(2**31) <= arg < 2**31, arg < 2**63, special and (arg == 1, arg % 16 == 0))
            if (kind := type(arg)) is int
            else (kind, arg is True)
            if kind is float or kind is bool
            else (arg.dtype, special and arg.data_ptr() % 16 == 0)
            for arg, special in zip(args, self._specialized, strict=False)
        ]
        form = card, *traits, *constants.items()
        if form in self._forms:
            run, code, rest, _ = self._forms[form]
            run(programs, 1, 1, active.get_current_stream(card), *code, *args, *rest)
            return
        with _compiling:
            if (compiled := self.kernel[(programs,)](*args, **constants)) is not None:
                code = compiled.function, compiled.packed_metadata, *_NO_PROFILER
                rest = self._trailing_arguments(len(args), constants)
                self._forms[form] = compiled.run, code, rest, compiled  # It owns the loaded code.

    def _trailing_arguments(self, given: int, constants: dict[str, Any]) -> list[Any]:
        """Since Triton 3.3, compiled code is passed its constants too."""
        parameters = self.kernel.params
        assert all(own.is_constexpr == (own.num >= given) for own in parameters)
        if hasattr(self.kernel, "non_constexpr_indices"):
            return []
        return [constants.get(own.name, own.default) for own in parameters[given:]]


def tiles_for_sums(count: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid and options that give each program one tile of `[count, width]`, in registers."""
    columns = min(triton.next_power_of_2(width), _WIDEST_TILE)
    rows = min(_TILE_VALUES // columns, _TALLEST_TILE)
    programs = triton.cdiv(count, rows) * triton.cdiv(width, columns)
    return (programs,), {"TILE_ROWS": rows, "TILE_COLUMNS": columns, "num_warps": _WARPS}


@triton.jit
def last_at_most(ascending, length, values, wanted):  # type: ignore[no-untyped-def]
    """For each wanted value, the last place in `ascending[:length]` that is no larger, or 0."""
    place = tl.full(values.shape, 0, tl.int64)
    while length > 1:
        half = length >> 1
        is_later = tl.load(ascending + place + half, mask=wanted, other=0) <= values
        place = tl.where(wanted & is_later, place + half, place)
        length -= half
    return place
