"""The `jaxprompt` command."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

import tyro

from jaxprompt import __version__
from jaxprompt.cli.commands import COMMANDS
from jaxprompt.cli.imports import Imports
from jaxprompt.errors import JaxpromptError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. By default, the arguments come from `sys.argv`."""
    if arguments is None:
        arguments = sys.argv[1:]
        # When run as a program, collect garbage less often: it would take a fifth of a short command's time.
        gc.set_threshold(20_000)
        atexit.register(gc.freeze)
    if list(arguments) == ["--version"]:
        print(f"jaxprompt {__version__}")
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command = tyro.extras.subcommand_cli_from_dict(
            COMMANDS,
            prog="jaxprompt",
            description="Prompt-based few-shot learning on JAX.",
            args=arguments or ["--help"],
        )
        if isinstance(command, Imports):
            command.import_modules()
        command.run()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe early
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (JaxpromptError, OSError) as error:
        print(f"jaxprompt: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jaxprompt: interrupted.", file=sys.stderr)
        return 130
    return 0
