"""The location of jaxprompt's cache, which holds only files that can be recreated."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxprompt"
