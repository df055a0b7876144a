"""The unused middle of each b-tree page, read and cleared in the file itself.

`secure_delete` clears a row where it is. But when SQLite moves rows to another page, it leaves
copies between the old page's cell pointers and its cells. No SQL reaches those bytes, short of a
`VACUUM`, and SQLite never interprets them. The layout is that of sqlite.org/fileformat2.html.
"""

import os
import struct
from collections.abc import Iterable, Iterator

# Without a pointer map, a page's first byte tells its kind only in a file of fewer pages than
# this. Other pages start with a page's number, whose first byte is then 0 or 1.
MOST_UNMAPPED_PAGES = 2**25

_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}  # by the first byte of a b-tree page
_CELLS = struct.Struct(">3xHH")  # how many there are, and where they begin
_TREE_PAGES = (b"\x01", b"\x05")  # in a pointer map: a root, and any other page of a b-tree
_LOCK_BYTE = 2**30
_PAGES_A_READ = 64  # each read lets the process's other threads run


class Pages:
    """Page numbers start at 1. The first page holds only the schema, and is left alone."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        header = self._read(0, 100)
        self.size = int.from_bytes(header[16:18], "big")
        if self.size == 1:
            self.size = 65536
        self._usable = self.size - header[20]
        self._is_mapped = any(header[52:56])
        self._zeros = bytes(self.size)

    def count(self) -> int:
        return os.fstat(self._descriptor).st_size // self.size

    def with_scraps(self, first: int, end: int) -> Iterator[int]:
        """The pages that seem to have some. It takes no lock, and `clear` looks again."""
        for start in range(first, end, _PAGES_A_READ):
            data = self._read((start - 1) * self.size, _PAGES_A_READ * self.size)
            for offset in range(0, len(data) - self.size + 1, self.size):
                number = start + offset // self.size
                if self._scraps(data, offset) and self._is_of_a_tree(number):
                    yield number

    def clear(self, numbers: Iterable[int]) -> None:
        """Call it only while writers are kept out and the log is wholly copied."""
        for number in sorted(numbers):
            position = (number - 1) * self.size
            page = self._read(position, self.size)
            scraps = self._scraps(page, 0) if len(page) == self.size else None
            if scraps and self._is_of_a_tree(number):
                os.lseek(self._descriptor, position + scraps.start, os.SEEK_SET)
                os.write(self._descriptor, bytes(len(scraps)))

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def _scraps(self, data: bytes, offset: int) -> range | None:
        """The unused middle of what may be a b-tree page, unless it is all zeros."""
        header_bytes = _HEADER_BYTES.get(data[offset])
        if header_bytes is None:
            return None
        cells, end = _CELLS.unpack_from(data, offset)
        start = header_bytes + 2 * cells
        end = end or 65536
        if not start < end <= self._usable:
            return None
        if self._zeros.startswith(data[offset + start : offset + end]):
            return None
        return range(start, end)

    def _is_of_a_tree(self, number: int) -> bool:
        if number == 1:
            return False
        if not self._is_mapped:
            return self.count() < MOST_UNMAPPED_PAGES
        stride = self._usable // 5 + 1
        map_page = (number - 2) // stride * stride + 2
        if map_page == _LOCK_BYTE // self.size + 1:
            map_page += 1
        if number <= map_page:
            return False
        entry = (map_page - 1) * self.size + 5 * (number - map_page - 1)
        return self._read(entry, 1) in _TREE_PAGES

    def _read(self, position: int, length: int) -> bytes:
        os.lseek(self._descriptor, position, os.SEEK_SET)
        return os.read(self._descriptor, length)
