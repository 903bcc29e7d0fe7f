"""The table of cases in NumPy's terms, and drawn shapes and strides."""

import cases
import numpy as np
from hypothesis import strategies as st

import normkit.numpy as nk


def results(case, arrays, dy, **extra):
    return case.differentiate(getattr(nk, f"{case.operator}_vjp"), arrays, dy, **extra)


@st.composite
def random_cases(draw):
    shape = (draw(st.integers(1, 3)), draw(st.integers(3, 40)), *draw(POSITIONS))
    axis = draw(st.integers(0, 1))
    groups = [g for g in range(1, shape[1] // 3 + 1) if shape[1] % g == 0]
    options = [
        cases.group_norm(shape, draw(st.sampled_from(groups))),
        cases.lrn((*shape, 1), draw(st.integers(1, 9))),
        cases.renorm((*shape, 3), 2, axis),
        cases.weight_norm((*shape, 3), axis),
        cases.batch_norm((*shape, 3), training=draw(st.booleans())),
        cases.instance_norm((*shape, 3)),
        cases.rows("layer_norm", shape, channel_axis=1),
        cases.rows("add_rms_norm", (*shape, 3), axes=1 + axis),
        cases.spectral_norm(shape, axis),
    ]
    return draw(st.sampled_from(options))


POSITIONS = st.lists(st.integers(1, 70), max_size=1) | st.lists(st.integers(1, 6), max_size=3)


def as_users_hold_it(draw, array):
    """The same values, permuted, stepped, reversed, unaligned, byte-swapped or read-only."""
    order = draw(st.permutations(range(array.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in order]
    dtype = array.dtype.newbyteorder(draw(st.sampled_from("===S")))
    shape = [array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    memory = np.zeros(int(np.prod(shape)) * dtype.itemsize + 1, np.uint8)
    base = np.ndarray(shape, dtype, memory, offset=draw(st.sampled_from([0, 0, 1])))
    view = base[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = array
    view.flags.writeable = draw(st.booleans())
    return view
