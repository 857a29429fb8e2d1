"""`bisect-cli cache`."""

from __future__ import annotations

from bisect_cli.report.text import plain, size
from bisect_cli.workers import store


def cache_command(clear: bool) -> int:
    place = plain(str(store.cache_root()))
    if clear:
        print(f"Freed {size(store.clear())} in {place}")
    else:
        print(f"{size(store.usage())} in {place}")
        print("BISECT_CLI_CACHE moves it, and `bisect-cli cache --clear` empties it.")
    return 0
