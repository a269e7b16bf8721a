"""The reader for TensorFlow Datasets, named as `tfds:NAME` or `tfds:NAME/CONFIG`, with an optional `@SPLIT`."""

import os
from contextlib import AbstractContextManager
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

from etils import epath

from jaxprompt.data.io.objects import table_of_examples
from jaxprompt.data.table import Table
from jaxprompt.errors import JaxpromptError, suggest


def read_tfds(source: str, default_split: str) -> Table:
    try:
        import tensorflow_datasets as tfds
        import tensorflow_datasets.text  # registers GLUE
    except ImportError:
        raise JaxpromptError(f"Reading {source} needs TensorFlow Datasets: install jaxprompt's 'tfds' extra.") from None

    name, _, split = source.removeprefix("tfds:").partition("@")
    split = split or default_split
    try:
        builder = tfds.builder(name)
        if not builder.is_prepared():
            # Unlike TFRecord, ArrayRecord files are read without TensorFlow.
            with _file_access_without_tensorflow():
                config = tfds.download.DownloadConfig(try_download_gcs=False)
                builder.download_and_prepare(file_format="array_record", download_config=config)
        if split.partition("[")[0] not in builder.info.splits:
            raise JaxpromptError(
                f"{source} has no split {split!r}. Add @SPLIT to its name. {suggest(split, builder.info.splits)}"
            )
        if builder.info.file_format == tfds.core.FileFormat.TFRECORD:
            examples = tfds.as_numpy(builder.as_dataset(split))
        else:
            examples = builder.as_data_source(split)
    except JaxpromptError:
        raise
    except Exception as error:  # each data set has its own download code, which may raise anything
        raise JaxpromptError(f"TFDS could not load {name}: {str(error).strip().splitlines()[0]}") from None
    classes = {key: getattr(feature, "names", None) for key, feature in builder.info.features.items()}
    return table_of_examples(f"tfds:{name}@{split}", examples, classes)


def _file_access_without_tensorflow() -> AbstractContextManager:
    """Let TFDS open files without TensorFlow, because installing TensorFlow would replace a notebook's libraries."""
    from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as lazy

    gfile = SimpleNamespace(GFile=lambda path, mode="r": epath.Path(path).open(mode))
    stand_in = SimpleNamespace(io=SimpleNamespace(gfile=gfile), compat=SimpleNamespace(as_text=os.fsdecode))
    return patch.dict(vars(lazy), {} if find_spec("tensorflow") else {"_module": stand_in})
