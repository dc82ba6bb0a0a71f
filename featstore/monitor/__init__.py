"""Where the memory and the time go, on every rank."""

from typing import TYPE_CHECKING

from featstore.lazy import export_on_first_use

if TYPE_CHECKING:
    from featstore.monitor.api import *  # noqa: F403
else:
    __getattr__, __dir__ = export_on_first_use(__name__, "featstore.monitor.api")
