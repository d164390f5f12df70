"""The `optdsl` command."""

from __future__ import annotations

import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout

from optdsl.cli.arguments import BAD_INPUT, UNSOLVED, build_parser
from optdsl.errors import ModelError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    output = sys.stdout
    if isinstance(output, io.TextIOWrapper):
        output.reconfigure(errors="backslashreplace")  # a column's name may not fit the terminal's encoding
    try:
        arguments = build_parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)

    def show(text: str) -> None:
        try:
            print(text, file=output, flush=True)
        except BrokenPipeError:  # the reader has seen enough; Python must not flush to it again at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())

    try:
        from optdsl import sessions
        from optdsl.cli import commands

        with redirect_stdout(sys.stderr), warnings.catch_warnings():  # only `show` reaches standard output
            warnings.showwarning = lambda message, *place, **more: print(f"warning: {message}")
            address = getattr(arguments, "cluster", None)
            with nullcontext() if address is None else sessions.placed(address):
                return int(getattr(commands, arguments.command)(arguments, show))
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return UNSOLVED
    except ModelError as error:
        message = str(error)
    except MemoryError:
        message = "the model does not fit in memory\nhint: check the declared sizes, and store data sparse"
    except Exception as error:
        if os.environ.get("OPTDSL_DEBUG"):
            raise
        message = f"a fault in optdsl itself: {error!r}\nhint: set OPTDSL_DEBUG=1 to see where, and report it"
    print(f"error: {message}", file=sys.stderr)
    return BAD_INPUT
