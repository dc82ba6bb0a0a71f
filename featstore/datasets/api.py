"""The package's public names."""

from featstore.datasets.dataset import Dataset, Task, open_dataset
from featstore.datasets.tables import DatasetError

__all__ = ["Dataset", "DatasetError", "Task", "open_dataset"]
