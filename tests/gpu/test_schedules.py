"""What the launch rules make of shapes that are too large to run here."""

import pytest
import torch

from normkit import _gpu, _ops
from normkit._core.problem import Stage
from normkit._core.slots import ITEM_BYTES
from normkit.torch._kernels import planning
from normkit.torch._operators import arguments


def schedule(record, stage, shape, channels, dtype=torch.bfloat16, **attributes):
    shapes = {"x": shape, "weight": channels, "bias": channels}
    arrays = {name: torch.empty(size, dtype=dtype, device="meta") for name, size in shapes.items()}
    op = arguments.check(record, arrays, {"eps": 1e-5, **attributes})
    return _gpu.schedule(planning.problem_for(op, op.in_slots(arrays), dtype, None), stage)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("side", [2, 3, 4, 7])
def test_batch_norm_of_small_images_needs_little_workspace(side, dtype):
    shape, attributes = (256, 512, side, side), {"training": True, "momentum": 0.1}
    tables = schedule(_ops.BatchNorm, Stage.FORWARD, shape, 512, dtype, **attributes).tables
    workspace = sum(table.length * ITEM_BYTES[table.dtype] for table in tables.values())
    assert workspace < 256 * 512 * side * side / 2  # half a byte for each element


@pytest.mark.parametrize("width", [5120, 16384])
def test_a_wide_row_is_read_twice_in_backward(width):
    found = schedule(_ops.LayerNorm, Stage.BACKWARD, (4096, width), width, normalized_shape=width)
    measure, apply, _add_up = (launch.settings for launch in found.launches)
    assert measure["dx"] is None and not apply["MODE"].many and not apply["MODE"].measures


def test_a_narrow_layer_norm_adds_up_in_few_rounds():
    found = schedule(_ops.LayerNorm, Stage.BACKWARD, (802816, 96), 96, normalized_shape=96)
    add_up = found.launches[-1]
    assert add_up.programs >= 24 and add_up.settings["rows"] <= 4 * add_up.settings["ROWS"]


@pytest.mark.parametrize(("batch", "groups", "parts"), [(2, 1, 64), (2, 32, 1), (1024, 1, 1)])
def test_few_wide_groups_are_merged_in_parts(batch, groups, parts):
    found = schedule(_ops.GroupNorm, Stage.BACKWARD, (batch, 512, 8000), 512, groups=groups)
    assert found.launches[1].settings["parts"] == parts
