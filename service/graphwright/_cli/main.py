"""The entry point, and the one place where errors become exit statuses."""

from __future__ import annotations

import os
import sys
import warnings

from rich.console import Console

from graphwright._cli.commands import app
from graphwright._cli.output import ExitStatus
from graphwright._cli.transform import with_flag_values
from graphwright._client.spelling import as_flag, errors_respelled
from graphwright._display.text import plain
from graphwright_protos.errors import (
    GraphwrightError,
    InvalidInputError,
    LimitError,
    UnauthenticatedError,
)
from graphwright_rewriters.support.disk_space import lack_of_space


def main(arguments: list[str] | None = None) -> None:
    # gRPC logs errors that are reported here anyway.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        with warnings.catch_warnings(), errors_respelled(as_flag):
            warnings.showwarning = lambda message, *_: _tell(f"Warning: {message}", "yellow")
            app(
                with_flag_values(sys.argv[1:] if arguments is None else arguments),
                prog_name="graphwright",
            )
    except (InvalidInputError, LimitError, UnauthenticatedError) as error:
        _fail(str(error), ExitStatus.BAD_INPUT)
    except GraphwrightError as error:
        _fail(str(error), ExitStatus.NO_ANSWER)
    except Exception as error:
        if cause := lack_of_space(error):  # As when what is printed goes to a full disk.
            _fail(f"Cannot write: {cause}. Free some space.", ExitStatus.BAD_INPUT)
        _fail(f"A fault in Graphwright: {error!r}", ExitStatus.NO_ANSWER)


def _fail(message: str, status: ExitStatus) -> None:
    _tell(f"Error: {message}", "red")
    sys.exit(status)


def _tell(message: str, style: str) -> None:
    for line in message.split("\n"):
        Console(stderr=True, soft_wrap=True).print(plain(line, style))
