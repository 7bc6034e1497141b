"""Prints everything that the commands show.

Names come from models and from users, so no text is read as markup or reaches the terminal as a
control sequence. `rich` is imported where it is used, as `generate` should start without it.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from rich.table import Table

_UNLIMITED_WIDTH = 100_000
_LONGEST_LINE = 100
_WIDEST_COLUMN = 40
"""A longer cell pushes the rest of its own row aside, and not the other rows."""
_HANGING_INDENT = " " * 4
_CONTROLS = {
    code: chr(code).encode("unicode_escape").decode()
    for code in (*range(0x20), *range(0x7F, 0xA0))
    if chr(code) not in "\n\t"
}


def say(text: str = "") -> None:
    _write(sys.stdout, _printable(text, keep="\n\t"))


def say_prose(piece: str) -> bool:
    """Prints a part of a text with no newline after it, and says whether anyone is still reading.

    Only control characters are escaped, as prose needs its joiners and its other kinds of space.
    """
    return _write(sys.stdout, piece.translate(_CONTROLS), end="")


def say_wrapped(text: str, indent: str = "") -> None:
    """Prints text in lines that fit the terminal, with a hanging indent."""
    from rich.console import Console
    from rich.text import Text

    columns = shutil.get_terminal_size((_LONGEST_LINE, 0)).columns
    width = min(max(columns, 20), _LONGEST_LINE) - len(_HANGING_INDENT)
    lines = Text(_printable(text)).wrap(Console(), width, overflow="fold")
    say(indent + f"\n{_HANGING_INDENT}".join(line.plain.rstrip() for line in lines))


def say_listing(
    headings: Sequence[str], rows: Iterable[Sequence[object]], notes: Sequence[str] = ()
) -> None:
    """Prints a table in lines that fit the terminal, even in a pipe.

    A row has a cell for each heading, and then one for each of `notes`. Those are for long text,
    which goes under the row with its label, unless it is empty.
    """
    from rich.cells import cell_len

    table = [[_printable(str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [
        max(size for row in table if (size := cell_len(row[column])) <= _WIDEST_COLUMN)
        for column in range(len(headings))
    ]
    for row in table:
        cells = zip(row, widths, strict=False)
        line = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in cells)
        say_wrapped(line.rstrip())
        for label, note in zip(notes, row[len(headings) :], strict=False):
            if note:
                say_wrapped(f"{label}: {note}", indent="  ")


def complain(text: str) -> None:
    _write(sys.stderr, _printable(text.rstrip(), keep="\n"))


def say_json(report: dict[str, Any]) -> None:
    _write(sys.stdout, json.dumps(report, indent=2, allow_nan=False))


def make_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(_printable(str(cell))) for cell in row))
    return table


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console

    table = make_table(headings, rows)
    # In a pipe, a row stays on one line so that it can be searched for.
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    with console.capture() as rendered:
        console.print(table)
    _write(sys.stdout, "\n".join(line.rstrip() for line in rendered.get().splitlines()))


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of (stage, done, total) that draws on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    console = Console(stderr=True)
    with Progress(*columns, TimeElapsedColumn(), console=console, transient=True) as bar:
        task = bar.add_task("Starting", total=None)

        def update(stage: str, done: int, total: int) -> None:
            bar.update(task, description=stage, completed=done, total=total or None)
            bar.tasks[0].finished_time = None  # The clock goes on after a stage is complete.

        yield update


def _printable(text: str, keep: str = "") -> str:
    escapes = {
        ord(character): character.encode("unicode_escape").decode()
        for character in set(text)
        if not character.isprintable() and character not in keep
    }
    return text.translate(escapes)


def _write(stream: TextIO, text: str, end: str = "\n") -> bool:
    encoding = stream.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(text, end=end, file=stream, flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. That does not change our status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return False
    return True
