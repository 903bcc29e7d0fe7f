"""Two kilobytes that change when a storage's bytes do, at the cost of reading them once."""

import torch
from torch import Tensor

# A prime, so that no pattern along a tensor's axes falls into the same columns and cancels.
_COLUMNS = 251
# PyTorch sums down columns at the speed of memory only while they are short. The count is
# odd, since an even number of changed signs adds up to nothing in a word's top bit.
_ROWS = 31
_WORD = 8


def checksum(storage: torch.UntypedStorage) -> Tensor:
    """The wrapping sums of the columns of a matrix of its words, whose last row may be short."""
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    row = _COLUMNS * _WORD
    in_rows, in_blocks = (len(data) - len(data) % size for size in (row, _ROWS * row))
    sums = _total(data[in_blocks:in_rows].view(torch.int64).view(-1, _COLUMNS))
    if in_blocks:
        sums += _total(data[:in_blocks].view(torch.int64).view(-1, _ROWS, _COLUMNS).sum(1))
    sums.view(torch.uint8)[: len(data) - in_rows].add_(data[in_rows:])
    return sums


def _total(rows: Tensor) -> Tensor:
    """The upper half of each word counts again, where it has room to carry."""
    return (rows + (rows >> 32)).sum(0)
