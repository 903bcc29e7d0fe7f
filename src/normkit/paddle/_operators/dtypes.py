"""Paddle's dtypes by the names that the shared code uses for them."""

import paddle

from normkit._core.slots import FLOAT_DTYPES

DTYPES: dict[str, paddle.dtype] = {name: getattr(paddle, name) for name in FLOAT_DTYPES}


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("paddle.")
