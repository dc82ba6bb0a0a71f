"""Reading the datasets that people have, and converting them."""

from featstore.program import IS_COMMAND

if not IS_COMMAND:
    from featstore.datasets.dataset import Dataset, Task, open_dataset
    from featstore.datasets.tables import DatasetError

__all__ = ["Dataset", "DatasetError", "Task", "open_dataset"]
