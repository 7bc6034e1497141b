"""Defines the command `cache`."""

from typing import Annotated

import typer

from tensorkiln.base.files import cache_folder
from tensorkiln.base.note_cache import NoteCache
from tensorkiln.caching.packages import PackageCache
from tensorkiln.cli.options import JsonOption, publish
from tensorkiln.cli.reports import Report, format_bytes
from tensorkiln.cli.terminal import say, say_table


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every entry first.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show or clear the cache of compiled models and kernels."""
    from tensorkiln.assemble.cache import KernelCache

    report: Report = {"folder": str(cache_folder()), "removed_bytes": 0, "parts": []}
    for part in (PackageCache(), KernelCache(), NoteCache()):
        if clear:
            report["removed_bytes"] += sum(entry.size for entry in part.entries())
            part.clear()
        sizes = [entry.size for entry in part.entries()]
        report["parts"].append(
            {
                "name": part.folder.name,
                "entries": len(sizes),
                "bytes": sum(sizes),
                "limit_bytes": part.limit_bytes,
            }
        )
    publish(report, _show, as_json)


def _show(report: Report) -> None:
    say(f"Folder: {report['folder']}")
    if report["removed_bytes"]:
        say(f"Removed: {format_bytes(report['removed_bytes'])}")
    rows = (
        (x["name"], x["entries"], format_bytes(x["bytes"]), format_bytes(x["limit_bytes"]))
        for x in report["parts"]
    )
    say_table(("Part", "Entries", "Size", "Limit"), rows)
