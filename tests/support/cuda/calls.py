"""Counts calls of Python and C functions as cProfile does, leaving out the stand-in's own."""

import contextlib
import os
import sys
import threading
import types

_OURS = os.path.dirname(__file__)
# These stand for C code that cProfile does not see: attributes, the dispatcher and destructors.
_UNSEEN = {"attribute", "__torch_dispatch__", "__del__", "python_calls", "counts"}


class _Profile(threading.local):
    entered = None
    """The frame by which this thread came into the stand-in, while it is there."""


@contextlib.contextmanager
def counted(card):
    """Adds to `card.calls`, by function, on this thread and on those that start from now on."""
    state = _Profile()

    def profile(frame, event, argument):
        if state.entered is not None:
            if event == "return" and frame is state.entered:
                state.entered = None
        elif event == "call":
            code = frame.f_code
            if code.co_filename.endswith("simple_registry.py"):  # Torch asks it about our mode.
                state.entered = frame
                return
            if code.co_filename.startswith(_OURS):
                state.entered = frame
            if state.entered is None or code.co_name not in _UNSEEN:
                card.calls[f"{os.path.basename(code.co_filename)}:{code.co_name}"] += 1
        elif event == "c_call":
            card.calls[argument.__name__] += 1

    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


@contextlib.contextmanager
def uncounted():
    """Spares the interpreter the cost of being profiled."""
    profile = sys.getprofile()
    if not isinstance(profile, types.FunctionType):  # None, or cProfile's.
        yield
        return
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(profile)
