"""`bisect-cli cache`."""

from __future__ import annotations

from rich.filesize import decimal

from bisect_cli.report.text import plain
from bisect_cli.workers import store


def cache_command(clear: bool) -> int:
    place, size = plain(str(store.cache_root())), store.usage()
    if clear:
        store.clear()
        print(f"Freed {decimal(max(size - store.usage(), 0))} in {place}")
    else:
        print(
            f"{decimal(size)} in {place}\nBISECT_CLI_CACHE moves it, and `bisect-cli cache --clear` empties it."
        )
    return 0
