"""List the signatures whose message a newer release may have reworded or dropped.

    python tools/check_anchors.py OLD NEW

OLD and NEW are folders that hold two releases of a package, as `pip install --target` makes them. A signature is listed
if an anchor of its is in OLD's Python files or shared libraries, and none is in NEW's. Search NEW for what it says now.
"""

import re
import sys
from pathlib import Path

import hyperscan
from faultbook.causes.catalogue import load_catalogue

BETWEEN_LITERALS = re.compile(rb"""["']\s*\+?\s*\n\s*f?["']""")  # where source code breaks a long message


def anchors_in(folder: Path, anchors: list[str]) -> set[str]:
    database = hyperscan.Database()
    database.compile(
        expressions=[re.escape(anchor).encode() for anchor in anchors],
        flags=hyperscan.HS_FLAG_SINGLEMATCH | hyperscan.HS_FLAG_CASELESS,
    )
    found: set[str] = set()

    def add(index: int, *_: object) -> None:
        found.add(anchors[index])

    for path in folder.rglob("*.py"):
        database.scan(BETWEEN_LITERALS.sub(b"", path.read_bytes()), match_event_handler=add)
    for path in filter(Path.is_file, folder.rglob("*.so*")):
        database.scan(path.read_bytes(), match_event_handler=add)
    return found


def main() -> None:
    folders = list(map(Path, sys.argv[1:]))
    if len(folders) != 2 or not all(map(Path.is_dir, folders)):
        sys.exit(__doc__)
    signatures = load_catalogue().signature
    anchors = sorted({anchor for signature in signatures for anchor in signature.anchors})
    old, new = (anchors_in(folder, anchors) for folder in folders)
    for signature in signatures:
        if new.isdisjoint(signature.anchors) and (gone := sorted(old.intersection(signature.anchors))):
            print(signature.id, *map(repr, gone))


if __name__ == "__main__":
    main()
