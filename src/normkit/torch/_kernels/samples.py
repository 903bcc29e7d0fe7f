"""Notices changes to weights that PyTorch does not count, by comparing some of their values.

A write into `.data`, a fused optimizer's step and an update of running statistics all leave a
tensor's version as it was. Each of them changes the whole tensor, so a sample shows it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from normkit._core import layout
from normkit._cpu.snapshots import Snapshot

WHOLE_UP_TO = 4096
"""A tensor with at most this many elements is compared whole."""
_RUNS, _RUN_LENGTH = 64, 16  # In float32, a run is a cache line.
# Multiples of this spread evenly, and follow no row length.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class _Taken(NamedTuple):
    """The sample of a weight that is not on the CPU."""

    indices: Tensor
    bytes: Tensor


class Sample(NamedTuple):
    """Some values of each of several weights. It does not keep the weights alive."""

    on_cpu: Snapshot
    elsewhere: dict[int, _Taken]
    """The keys are the `id`s of the weights."""

    @classmethod
    def of(cls, weights: Sequence[Tensor]) -> Self:
        snapshots, elsewhere = [], {}
        for weight in filter(torch.numel, weights):
            if _is_addressable(weight):
                snapshots.append(_snapshot(weight))
            else:
                indices = torch.from_numpy(_spread(weight)).to(weight.device)
                elsewhere[id(weight)] = _Taken(indices, _bytes_at(weight, indices))
        return cls(Snapshot.joined(snapshots), elsewhere)

    @classmethod
    def joined(cls, samples: Sequence["Sample"]) -> Self:
        elsewhere = {key: taken for each in samples for key, taken in each.elsewhere.items()}
        return cls(Snapshot.joined([each.on_cpu for each in samples]), elsewhere)

    def matches(self, weights: Sequence[Tensor]) -> bool:
        """Returns whether the values are unchanged. The weights must be at their old addresses."""
        return self.on_cpu.matches() and (not self.elsewhere or self._matches_elsewhere(weights))

    def _matches_elsewhere(self, weights: Sequence[Tensor]) -> bool:
        pairs: dict[torch.device, list[tuple[Tensor, Tensor]]] = {}
        for weight in weights:
            if weight.is_cuda and torch.cuda.is_current_stream_capturing():
                return True  # A CUDA graph cannot wait for the answer.
            if (taken := self.elsewhere.get(id(weight))) is not None:
                pair = _bytes_at(weight, taken.indices), taken.bytes
                pairs.setdefault(weight.device, []).append(pair)
        # The host waits once for each device.
        return all(torch.equal(*map(torch.cat, zip(*each, strict=True))) for each in pairs.values())


def _is_addressable(weight: Tensor) -> bool:
    return weight.is_cpu


def _run_starts(weight: Tensor) -> NDArray[np.int64]:
    """Returns the flat indices at which the runs begin.

    Two runs are the two ends. Another has a value that is not zero, since in a sparse weight all
    the rest could be zeros, which scaling does not change.
    """
    last = weight.numel() - _RUN_LENGTH
    spread = np.arange(_RUNS - 2) * _GOLDEN_RATIO % 1 * last
    first_nonzero = int(weight.ne(0).view(torch.uint8).argmax())
    return np.sort([*spread, min(first_nonzero, last), last]).astype(np.int64)


def _spread(weight: Tensor) -> NDArray[np.int64]:
    """Returns the flat indices of the elements that are compared."""
    if weight.numel() <= WHOLE_UP_TO:
        return np.arange(weight.numel(), dtype=np.int64)
    return (_run_starts(weight)[:, None] + np.arange(_RUN_LENGTH)).ravel()


def _snapshot(weight: Tensor) -> Snapshot:
    shape, strides, count = tuple(weight.shape), weight.stride(), weight.numel()
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (weight.storage_offset() + last + 1) * weight.itemsize > weight.untyped_storage().nbytes():
        raise RuntimeError(f"a weight of shape {shape} has had its storage freed")
    if not layout.is_dense(shape, strides, layout.memory_order(shape, strides)):
        offsets, length = np.array(strides) @ np.unravel_index(_spread(weight), shape), 1
    elif count <= WHOLE_UP_TO:
        offsets, length = np.zeros(1, np.int64), count
    else:
        offsets, length = _run_starts(weight.as_strided([count], [1])), _RUN_LENGTH
    addresses = [weight.data_ptr() + offset * weight.itemsize for offset in offsets.tolist()]
    return Snapshot.take(addresses, length * weight.itemsize)


def _bytes_at(weight: Tensor, indices: Tensor) -> Tensor:
    """Returns these elements as bytes, which compare equal even for a NaN."""
    return weight.detach().take(indices).view(torch.uint8)
