"""Implements the `tensorkiln` command."""

import atexit
import gc
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import NoReturn

from tensorkiln.base.errors import TensorkilnError
from tensorkiln.base.garbage import rare_collections
from tensorkiln.cli.terminal import complain

_BAD_INPUT = 2
_INTERNAL_ERROR = 3


@rare_collections()
def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a command, and exits.

    The status is 0 on success, 1 on a failed check, 2 on bad input and 3 on a fault of our own.
    """
    atexit.register(gc.freeze)  # Python's last collection would take a tenth of a short compile.
    if arguments is None and sys.argv[1:2] == ["compile"]:
        from tensorkiln.assemble.workers import expect_kernels

        expect_kernels()  # A worker can be ready by the time that the arguments are parsed.
    from tensorkiln.cli.commands import app

    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(arguments, prog_name="tensorkiln")
    except (TensorkilnError, OSError) as error:
        complain(f"error: {error}")
        raise SystemExit(_BAD_INPUT) from None
    except MemoryError as error:
        complain(f"error: Out of memory. {error}")
        raise SystemExit(_BAD_INPUT) from None
    except Exception as error:
        if os.environ.get("TENSORKILN_TRACEBACK") == "1":
            complain(traceback.format_exc())
        else:
            complain(
                f"internal error: {type(error).__name__}: {error}\n"
                "This is a fault in Tensorkiln. Set TENSORKILN_TRACEBACK=1 to see where."
            )
        raise SystemExit(_INTERNAL_ERROR) from None
    raise SystemExit(0)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    complain(f"warning: {message}")
