"""Runs an exported program through the passes, and does for them what Dynamo would.

`lifting.py` takes the graph out of the program's module, `tracing.py` finds its fake values and its
guards, and `running.py` chooses a compiled graph for each call.
"""

from functools import partial
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from normkit._ops import checks
from normkit.torch._graph import compiling
from normkit.torch._graph.exported import lifting, running
from normkit.torch._operators.arguments import argument_errors


def optimize(program: ExportedProgram, /, **options: Any) -> nn.Module:
    """Returns a module that runs an exported program with normkit's kernels, without Dynamo.

    The module takes and returns what `program.module()` does, raises the same errors for sizes
    outside the exported ranges, and shares the program's parameters and buffers. The program itself
    is not changed. Several threads may call the module at once.

    The first call rewrites the graph, and the result serves all sizes that the program allows.
    Another graph is made only for a size of 0 or 1, or for another dtype, device, memory layout,
    gradient mode or state of autocast. So call it under `torch.inference_mode()`, and once with a
    typical input before serving. The module cannot be saved or copied: save the program instead.

    Args:
        program: What `torch.export.export` or `torch.export.load` has returned.
        options: Those of `backend`, as keywords. `freeze=True` computes once whatever depends only
            on the weights, in calls without gradients. `then="inductor"` goes through Dynamo.

    Example:
        >>> import torch
        >>> import normkit.torch as nk
        >>> model = torch.nn.Sequential(torch.nn.GroupNorm(2, 8), torch.nn.SiLU()).eval()
        >>> sizes = {2: torch.export.Dim("length", max=4096)}
        >>> program = torch.export.export(model, (torch.randn(2, 8, 50),), dynamic_shapes=[sizes])
        >>> served = nk.optimize(program, freeze=True)
        >>> with torch.inference_mode():
        ...     served(torch.randn(2, 8, 300)).shape
        torch.Size([2, 8, 300])
    """
    with argument_errors("optimize"):
        if not isinstance(program, ExportedProgram):
            found, expected = f"is a {type(program).__name__}", "a torch.export.ExportedProgram"
            raise checks.ArgumentError("program", found, expected, wrong_type=True)
        checked = compiling.check_options(options)
    module = program.module()
    if checked.settings.for_inductor:  # Its cache keeps only guards on Dynamo's symbols.
        module.compile(backend=partial(compiling.compile_graph, options=checked))
    else:
        lifting.delegate(module, running.Runner(module, checked))
    return module
