"""A checksum of two kilobytes that changes when a storage's bytes do, and reads them once."""

import torch
from torch import Tensor

# This is a prime, so that no pattern along a tensor's axes falls into one column and cancels.
_COLUMNS = 251
# PyTorch sums down columns at the speed of memory only while they are short. The count is
# odd, since an even number of changed signs adds up to nothing in a word's top bit.
_ROWS = 31
_WORD = 8


def checksum(storage: torch.UntypedStorage) -> Tensor:
    """Returns the wrapping column sums of the storage, read as a matrix of 64-bit words.

    The last row may be short.
    """
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    row = _COLUMNS * _WORD
    in_rows, in_blocks = (len(data) - len(data) % size for size in (row, _ROWS * row))
    sums = _total(data[in_blocks:in_rows].view(torch.int64).view(-1, _COLUMNS))
    if in_blocks:
        sums += _total(data[:in_blocks].view(torch.int64).view(-1, _ROWS, _COLUMNS).sum(1))
    sums.view(torch.uint8)[: len(data) - in_rows].add_(data[in_rows:])
    return sums


def _total(rows: Tensor) -> Tensor:
    """Sums the rows. The upper half of each word is added again below, where it can carry."""
    return (rows + (rows >> 32)).sum(0)
