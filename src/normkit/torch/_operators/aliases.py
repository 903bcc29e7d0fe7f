"""Names for the types that the PyTorch front end passes around."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]
"""A call's tensors, by the names of its operator's slots. The input is always "x"."""

OptionalTensors = Mapping[str, Tensor | None]
"""The same as a public function gathers them: unchecked, and with None for an absent one."""

Results = Tensor | tuple[Tensor, ...]
"""What a public function returns. Those that add a residual return the sum too."""

Lengths = Tensor | Sequence[int]
Modulation = tuple[Tensor, Tensor]

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup as ProcessGroup
else:  # A build of PyTorch may lack torch.distributed.
    ProcessGroup = getattr(torch.distributed, "ProcessGroup", object)
