"""Cases that run on several threads, in a module that a data loader's workers can import."""

import cases
import torch
from torch_cases import function_of, to_tensor

# One for each operator, large enough to run on several threads.
CASES = list({case.operator: case for case in cases.LARGE}.values())


class Normalized(torch.utils.data.Dataset):
    def __len__(self):
        return len(CASES)

    def __getitem__(self, index):
        return function_of(CASES[index])(*map(to_tensor, CASES[index].arrays()[0]))
