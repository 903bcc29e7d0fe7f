"""Keeps copies of some pieces of memory, which one native call compares with what is there now."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from normkit._cpu import compiler


class Snapshot:
    """Copies of pieces of memory. The caller must know that their addresses are still valid."""

    def __init__(self, table: NDArray[np.uint64], copies: Sequence[NDArray[np.uint8]]) -> None:
        """Each row of the table is a `comparing.Piece`, and points into one of the copies."""
        self._table, self._copies = table, copies
        self._arguments = table.ctypes.data, len(table)

    @classmethod
    def take(cls, addresses: Sequence[int], length: int) -> Self:
        """Copies `length` bytes from each address."""
        pieces = [ctypes.string_at(address, length) for address in addresses]
        copy = np.frombuffer(b"".join(pieces), np.uint8)
        rows = [
            (address, copy.ctypes.data + place * length, length)
            for place, address in enumerate(addresses)
        ]
        return cls(np.array(rows, np.uint64).reshape(-1, 3), [copy])

    @classmethod
    def joined(cls, snapshots: Sequence["Snapshot"]) -> Self:
        tables = [np.empty((0, 3), np.uint64), *(each._table for each in snapshots)]
        return cls(np.concatenate(tables), [copy for each in snapshots for copy in each._copies])

    def matches(self) -> bool:
        return not _differs()(*self._arguments)


@functools.cache
def _differs() -> Callable[[int, int], int]:
    # The call keeps the GIL, so that no other thread frees a tensor meanwhile.
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
    return prototype(compiler.address_of(compiler.COMPARING))
