"""Reading tables, finding their texts and labels, and writing predictions. Nothing here imports JAX."""

from jaxprompt.data.benchmarks.corpora import load_split
from jaxprompt.data.io.reading import read
from jaxprompt.data.schema.dataset import Dataset
from jaxprompt.data.table import Table

__all__ = ["Dataset", "Table", "load_split", "read"]
