"""The option that loads a user's own methods."""

import os
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated

import tyro

from jaxprompt.errors import JaxpromptError


@dataclass(kw_only=True)
class Imports:
    imports: Annotated[tuple[str, ...], tyro.conf.UseAppendAction, tyro.conf.arg(name="import", metavar="MODULE")] = ()
    """A Python module or .py file that registers methods of your own. Repeat the option to import several."""

    def import_modules(self) -> None:
        for given in self.imports:
            path = Path(os.path.expanduser(given))
            folder, name = (path.parent, path.stem) if path.suffix == ".py" else (Path(), given)
            sys.path.insert(0, str(folder.resolve()))
            try:
                import_module(name)
            except ModuleNotFoundError as error:
                raise JaxpromptError(f"--import {given} failed, because there is no module {error.name!r}.") from None
