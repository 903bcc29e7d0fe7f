"""Names for the types that the PyTorch front end passes around."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]
"""These are a call's tensors, by the names of its operator's slots. The input is always "x"."""

OptionalTensors = Mapping[str, Tensor | None]
"""A public function gathers its tensors in this form: unchecked, with None for an absent one."""

Results = Tensor | tuple[Tensor, ...]
"""A public function returns this. One that adds a residual returns the sum too."""

Lengths = Tensor | Sequence[int]
Modulation = tuple[Tensor, Tensor]

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup as ProcessGroup
else:  # A build of PyTorch may lack torch.distributed.
    ProcessGroup = getattr(torch.distributed, "ProcessGroup", object)
