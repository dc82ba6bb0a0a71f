"""Reading the datasets that people have, and converting them."""

from featstore.datasets.dataset import Dataset, Task, open_dataset
from featstore.datasets.lazy_array import DatasetError

__all__ = ["Dataset", "DatasetError", "Task", "open_dataset"]
