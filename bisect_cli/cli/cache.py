"""`bisect-cli cache`."""

from __future__ import annotations

from bisect_cli.cache_root import cache_root
from bisect_cli.report.text import plain, size
from bisect_cli.workers import cache


def cache_command(clear: bool) -> int:
    place = plain(str(cache_root()))
    if clear:
        print(f"Freed {size(cache.clear())} in {place}")
    else:
        print(f"{size(cache.usage())} in {place}")
        print("BISECT_CLI_CACHE moves it, and `bisect-cli cache --clear` empties it.")
    return 0
