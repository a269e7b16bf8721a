"""Files in and out, and metrics. Nothing here imports JAX."""

from jaxprompt.data.corpora import load_split
from jaxprompt.data.dataset import Dataset
from jaxprompt.data.reading import read
from jaxprompt.data.table import Table

__all__ = ["Dataset", "Table", "load_split", "read"]
