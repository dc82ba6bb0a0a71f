"""A disk, CPU and GPU feature store for training graph neural networks."""

from typing import TYPE_CHECKING

from featstore.lazy import export_on_first_use

__version__ = "0.1.0"
if TYPE_CHECKING:
    from featstore.api import *  # noqa: F403
else:
    __getattr__, __dir__ = export_on_first_use(__name__, "featstore.api")
