"""List the data cache, or remove what has not been used."""

import argparse
import time
from datetime import date
from itertools import groupby

from isotrain.support.errors import UserError
from isotrain.support.quantities import format_size
from isotrain.support.tables import format_table


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="isotrain cache",
        description="List the prepared data by source. Whatever is removed is prepared again "
        "when a run needs it. What a running job may be reading is never removed.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--prune", type=float, metavar="DAYS", help="remove what no run has opened for so long"
    )
    days = parser.parse_args(arguments).prune
    if days is not None and not days >= 0:
        raise UserError(f"--prune {days} must be 0 or more.")

    from isotrain.data.cache import cache_root, entries, in_use_since

    kept = sorted(entries(), key=lambda entry: entry.source)
    if days is not None:
        oldest, since = time.time() - days * 86400, in_use_since()
        unused = [entry for entry in kept if entry.used <= oldest]
        removed = {entry for entry in unused if entry.used < since}
        kept = [entry for entry in kept if entry not in removed]
        for entry in removed:
            entry.remove()
        print(f"Removed {format_size(sum(entry.bytes for entry in removed))}.")
        if spared := sum(entry.bytes for entry in unused if entry not in removed):
            print(f"Kept {format_size(spared)} that a running job may be reading.")
    rows = [["source", "entries", "size", "last used"]]
    for source, group in groupby(kept, lambda entry: entry.source):
        members = list(group)
        size = format_size(sum(entry.bytes for entry in members))
        used = date.fromtimestamp(max(entry.used for entry in members))
        rows.append([source, f"{len(members):,}", size, str(used)])
    if kept:
        print(*format_table(rows, left={0}), sep="\n")
    print(f"{cache_root()} holds {format_size(sum(entry.bytes for entry in kept))}.")
    return 0
