"""Everything that the commands print goes through here.

Names come from models and from users, so no text is read as markup or reaches the terminal as a
control sequence.
"""

import contextlib
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNLIMITED_WIDTH = 100_000


def say(text: str = "") -> None:
    _write(sys.stdout, _printable(text, keep="\n\t"))


def say_wrapped(text: str) -> None:
    """Prints an item of a list, in lines that fit the terminal."""
    width = max(shutil.get_terminal_size().columns, 20)
    say(textwrap.fill(_printable(text), width, initial_indent="  ", subsequent_indent="    "))


def complain(text: str) -> None:
    _write(sys.stderr, _printable(text.rstrip(), keep="\n"))


def say_json(report: dict[str, Any]) -> None:
    _write(sys.stdout, json.dumps(report, indent=2, allow_nan=False))


def make_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(_printable(str(cell))) for cell in row))
    return table


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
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


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. That changes neither our work nor our status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
