"""Tells from a file's status that it has not changed, so that it need not be read again."""

import os
import time

SETTLING_NS = 3_000_000_000
"""A file that changed more recently could change again within one tick of its file system's clock,
and keep its times. The coarsest tick, which is FAT's, is 2 seconds."""
_EARLIEST_NS = 1_000_000_000 * 10**9
"""A time before 2001 is a constant that an image or a driver gives to every file."""


def stamp_of(status: os.stat_result) -> str | None:
    """Returns a text that any later change to the file alters, or None if one might not.

    It has the time of the last change of status, which no program can set back as it can `mtime`.
    """
    if not _EARLIEST_NS < status.st_ctime_ns < time.time_ns() - SETTLING_NS:
        return None
    return (
        f"{status.st_dev} {status.st_ino} {status.st_size} "
        f"{status.st_mtime_ns} {status.st_ctime_ns}"
    )
