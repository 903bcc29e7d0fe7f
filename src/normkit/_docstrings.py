"""The text that the three front ends' public docstrings share, and the decorator that inserts it.

A public function's or layer's literal docstring says what it computes and what is particular to its
framework, and ends with an example. `documented` puts the formula, the shapes, the arguments and
the result between the two.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_Public = TypeVar("_Public", bound=Callable[..., Any])


class _Page(NamedTuple):
    """The text in all of one operator's docstrings. `{layouts}` stands for one of `_LAYOUTS`."""

    formula: str
    shapes: str
    returns: str = "The result has the input's shape."


_STANDARDIZE = "y = (x - mean) / sqrt(var + eps) * weight + bias\nThe mean and the biased variance"
_PER_CHANNEL = "{layouts}\nThe weight, the bias and any running statistics are `(C,)`."
_PER_POSITION = (
    "The input is `(*, *normalized_shape)`, or for example `(N, C, *)` with `channel_axis=1`.\n"
    "The parameters have `normalized_shape`."
)
_WITH_SUM = "The result is the pair `(y, total)`, each of the input's shape."

_PAGES = {
    "group_norm": _Page(
        f"{_STANDARDIZE} are each sample's, over a group's channels and all positions.",
        "{layouts}\nThe weight and the bias are `(C,)`.",
    ),
    "group_statistics": _Page(
        "mean = sum(x) / size, and variance = sum((x - mean)**2) / size\n"
        "The sums run over a group's channels and the positions of all parts so far.",
        "{layouts}\nThe parts may differ only in their positions.",
        "A `GroupStatistics` has `size`, and the float64 `mean` and `variance` as `(N, groups)`.",
    ),
    "instance_norm": _Page(f"{_STANDARDIZE} are over one channel of one sample.", _PER_CHANNEL),
    "batch_norm": _Page(f"{_STANDARDIZE} are over one channel of all samples.", _PER_CHANNEL),
    "layer_norm": _Page(f"{_STANDARDIZE} are over the normalized axes.", _PER_POSITION),
    "rms_norm": _Page("y = x / sqrt(mean(x**2) + eps) * weight", _PER_POSITION),
    "add_layer_norm": _Page(
        "total = x + residual\ny = (total - mean(total)) / sqrt(var(total) + eps) * weight + bias",
        _PER_POSITION,
        _WITH_SUM,
    ),
    "add_rms_norm": _Page(
        "total = x + residual\ny = total / sqrt(mean(total**2) + eps) * weight",
        _PER_POSITION,
        _WITH_SUM,
    ),
    "normalize": _Page(
        "y = x / max(norm(x, p), eps) * weight + bias",
        "The input has any shape. The weight and the bias have the sizes of the normalized axes.",
    ),
    "local_response_norm": _Page(
        "y[c] = x[c] * (k + alpha / size * sum(x[j]**2)) ** -beta\n"
        "j runs over the channels from c - size // 2 to c + (size - 1) // 2 that exist.",
        "{layouts}\nIt has three or more axes.",
    ),
    "renorm": _Page(
        "y = x * min(1, max_norm / norm(x, p)), for each slice",
        "The input has one or more axes. A slice is everything at one index of the chosen axis.",
    ),
    "weight_norm": _Page(
        "w = g * v / norm(v), with the norm over every axis but one",
        "`v` has any shape. `g` is `(size,)` or `(1, ..., size, ..., 1)`, with the size of that\n"
        "axis. For the whole tensor, `g` has one element.",
        "The weight has the shape of `v`.",
    ),
    "spectral_norm": _Page(
        "y = W / sigma, where sigma = u @ W @ v\n"
        "Power iteration moves `u` and `v` towards the first singular vectors of W.",
        "The weight has any shape. One axis is the rows of W, and the others are its columns.\n"
        "`u` is `(rows,)`, and `v` is `(columns,)`.",
        "The result has the weight's shape.",
    ),
}

_LAYOUTS = {
    "torch": "The input is `(N, C, *)`, and may be contiguous or channels-last in memory.",
    "paddle": "The input is `(N, C, *)` in formats like NCHW, and `(N, *, C)` in those like NHWC.",
    "numpy": "The input is `(N, C, *)`, or `(N, *, C)` with `channel_axis=-1`.",
}

_OVER_CHANNELS = {
    "channel_axis": "The one axis to normalize over. None takes the last axes.",
    "modulation": "The pair in `y * (1 + scale) + shift`, each `(N, C)` or shaped like the input.",
}
_ROOT_MEAN_SQUARE = {"eps": "The term beside the mean square. None is 2**-23 (float64: 2**-52)."}

# This table has the arguments' meanings for all docstrings (""), and then for layers, an operator
# or a framework. An inner key lists all the names that the frameworks have for one argument.
_ARGUMENTS = {
    "": {
        "x input": "The values to normalize.",
        "weight": "The factors of the normalized values, if any.",
        "bias": "The terms that are added after the weight, if any.",
        "eps epsilon": "The number that is added to the variance.",
        "num_groups": "The number of groups, which must divide the number of channels.",
        "normalized_shape": "The size or sizes of the axes to normalize over.",
        "channel_axis": "The axis of the channels, which may be any but the first.",
        "running_mean": "The average of earlier means, which training updates in place.",
        "running_var": "The average of earlier unbiased variances, which is updated with it.",
        "training use_input_stats": "Whether to use the input's statistics, not the running ones.",
        "momentum": "The weight of the new value in each running average.",
        "lengths": "How many positions of each sample of a 3-D input count. Others become zero.",
        "statistics": "The whole image's `group_statistics`, if the input is one part of it.",
        "previous": "The statistics of the parts before this one, if any.",
        "process_group": "The ranks whose inputs share the statistics.",
        "residual": "The values that are added to the input first, with its shape and dtype.",
        "offset": "The `(N, C)` values that are added to the input before the norm.",
        "modulation": "The pair in `y * (1 + scale) + shift`, each `(N, C)`.",
        "shortcut": "The values, of the input's shape, that are added just before the activation.",
        "activation": 'What follows the norm, any modulation and any shortcut: "silu", "relu",\n'
        '    "relu6", "hardswish", "gelu", "gelu_tanh", "mish", ("leaky_relu", slope) or\n'
        '    ("elu", alpha).',
        "gate": "The values, of the input's shape, whose SiLU multiplies the result last.",
        "gate_first": "Whether the gate's SiLU multiplies the input instead.",
        "inplace": "Whether to overwrite the input, which is refused where a gradient is needed.",
        "out": "The array to write the result into, which may be the input.",
        "out_dtype": "The dtype that the result is rounded to, once. None keeps the input's.",
        "p": "The order of the norm, such as 1, 2 or infinity.",
        "module layer": "The layer that has the weight. It is changed in place.",
    },
    "layer": {
        "num_channels num_features": "The number of channels, C.",
        "affine elementwise_affine": "Whether the layer has parameters to learn.",
        "bias": "Whether the parameters include a bias.",
        "track_running_stats": "Whether the layer keeps running statistics for evaluation.",
        "device": "The device of the parameters.",
        "dtype": "The dtype of the parameters.",
    },
    "layer_norm": _OVER_CHANNELS,
    "add_layer_norm": _OVER_CHANNELS,
    "rms_norm": _OVER_CHANNELS | _ROOT_MEAN_SQUARE,
    "add_rms_norm": _OVER_CHANNELS | _ROOT_MEAN_SQUARE,
    "normalize": {
        "dim axis": "The axis or axes to normalize over. None takes all of them.",
        "eps epsilon": "The smallest divisor.",
    },
    "local_response_norm": {
        "size": "The number of channels in the window, which may exceed C.",
        "alpha": "The factor of the squares, which must not be negative.",
        "beta": "The exponent. 0.5, 0.75 and 1 are fastest.",
        "k": "The constant beside the squares, which must not be negative.",
        "convention": '"torch" is the formula above. "onnx" mirrors its window, and "alexnet"\n'
        "    also leaves alpha undivided.",
    },
    "renorm": {
        "dim axis": "The axis whose indices are the slices.",
        "maxnorm max_norm": "The largest norm that a slice keeps.",
    },
    "weight_norm": {
        "v": "The direction of the weight.",
        "g": "The length of each slice of the weight.",
        "dim axis": "The axis that the norm leaves out. None takes the norm of the whole tensor.",
        "name": "The name of the weight.",
    },
    "spectral_norm": {
        "weight x": "The weight to scale.",
        "weight_shape": "The shape of the weights that the layer is called with.",
        "u": "The estimate of the left singular vector.",
        "v": "The estimate of the right singular vector.",
        "n_power_iterations power_iters": "The number of steps of power iteration in a call.",
        "eps": "The norm under which a step of the iteration keeps the previous vector.",
        "dim axis": "The axis of the matrix's rows.",
        "name": "The name of the weight.",
    },
    "torch batch_norm": {
        "momentum": "The weight of the new value in each running average. A layer also takes\n"
        "    None, for a plain average.",
    },
    "paddle": {
        "momentum": "The weight of the old value in each running average.",
        "running_var": "The average of earlier biased variances, which is updated with it.",
        "use_global_stats": "True always uses the running statistics. By default evaluation does.",
        "data_format data_layout": 'The order of the axes, such as "NCHW" or "NHWC".',
        "weight_attr param_attr": "The weight's `ParamAttr`, or False for no weight.",
        "bias_attr": "The bias's `ParamAttr`, or False for no bias.",
        "name": "Paddle's optional name, which does not affect the result.",
    },
    "paddle instance_norm": {
        "running_mean running_var use_input_stats momentum": "It has no effect, as in Paddle.",
    },
}


def documented(
    operator: str, like: Callable[..., Any] | None = None, returns: str = "", **own: str
) -> Callable[[_Public], _Public]:
    """Returns a decorator that completes the docstring of a function or a layer, in place.

    `like` has the real signature of a function that takes `*args`. `returns` replaces the
    operator's result, and `own` has the meanings of arguments that no one else takes.
    """

    def complete(public: _Public) -> _Public:
        if public.__doc__ is None:  # Python runs with -OO.
            return public
        module = public.__module__.partition("._")[0]
        framework, page = module.split(".")[1], _PAGES[operator]
        kind = "layer" if isinstance(public, type) else "function"
        scopes = "", framework, operator, kind, f"{framework} {operator}"  # The last one wins.
        meanings = {
            name: meaning
            for scope in scopes
            for names, meaning in _ARGUMENTS.get(scope, {}).items()
            for name in names.split()
        } | own
        summary, prompt, example = inspect.cleandoc(public.__doc__).partition(">>>")
        library = "numpy as np" if framework == "numpy" else framework
        imports = f">>> import {library}\n>>> from {module} import {public.__name__}\n"
        forward = getattr(public, "forward", None)
        sections = {
            "Formula": page.formula,
            "Shapes": page.shapes.format(layouts=_LAYOUTS[framework]),
            "Args": _describe_arguments(like or public, meanings),
            "Args of a call": _describe_arguments(forward, meanings) if forward else "",
            "Returns": returns or page.returns,
            "Example": imports + prompt + example,
        }
        public.__doc__ = summary + "\n\n".join(
            f"{title}:\n{text}".replace("\n", "\n    ") for title, text in sections.items() if text
        )
        return public

    return complete


def _describe_arguments(function: Callable[..., Any], meanings: dict[str, str]) -> str:
    """Returns a line for each argument. One that a newer framework has added is left out."""
    names = inspect.signature(function).parameters
    return "\n".join(f"{name}: {meanings[name]}" for name in names if name in meanings)
