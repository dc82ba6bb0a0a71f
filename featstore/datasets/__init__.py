"""Reading the datasets that people have, and converting them."""

from typing import TYPE_CHECKING

from featstore.lazy import export_on_first_use

if TYPE_CHECKING:
    from featstore.datasets.api import *  # noqa: F403
else:
    __getattr__, __dir__ = export_on_first_use(__name__, "featstore.datasets.api")
