"""Draws PyTorch programs, as source text, in which norms meet what a graph rewrite can get wrong.

In a template, `{a}` is the latest value, `{b}` is anything that may broadcast with it, `{c}` is a
recent value, and `{t}` is one that the last lines read. `observed_calls.py` makes the arguments.
"""

import random
import re
from dataclasses import replace
from typing import NamedTuple

import torch
from observed_calls import Arguments, Line, Program, is_well_conditioned, parameter_names

NORMS = [
    "group_norm({a}, p.cw, p.cb)",
    "F.group_norm(input={a}, num_groups=2, eps=1e-3)",
    "F.batch_norm({a}, p.mean, p.var, p.cw, p.cb, True)",
    "F.batch_norm({a}, p.mean, p.var, weight=p.cw, bias=p.cb, training=True, momentum=0.3)",
    "F.batch_norm({a}, p.mean, p.var, p.cw, p.cb)",
    # As the module does, which counts its batches.
    "(p.count.add_(1), F.batch_norm({a}, p.mean, p.var, p.cw, p.cb, True))[1]",
    "F.instance_norm({a})",
    "F.layer_norm({a}, p.w.shape, p.w, p.b)",
    "F.layer_norm({a}, normalized_shape=p.w.shape, weight=p.w)",
    "F.layer_norm({a}.movedim(1, -1), p.cw.shape, p.cw, p.cb).movedim(-1, 1)",
    "F.rms_norm({a}, p.w.shape, p.w, 1e-3)",
    "F.normalize({a}, dim=dim) * 2",
    "{a} * torch.rsqrt({a}.pow(2).mean(-1, keepdim=True) + 1e-2)",
    "{a} / torch.sqrt(input=({a} * {a}).mean(dim=dim, keepdim=True) + 1e-2)",
    "({a} - {a}.mean(1, True)) / ({a}.var(1, unbiased=False, keepdim=True) + 1e-2).sqrt()",
    "({a} - p.channel) / p.spread.sqrt()",
    "({a}[0] - p.channel) / p.spread.sqrt()",
    "({a} - p.channel) / p.zero_spread.sqrt()",
]
RARE_NORMS = [
    "F.local_response_norm({a}, 3)",
    "{a}.renorm(2, 0, 1)",
    "torch._weight_norm({a}, p.channel, 1)",
    "F.instance_norm({a}, p.mean, p.var, p.cw, p.cb)",
    "F.normalize({a}, 1, dim)",
    "{a} / ({a}.norm(2, dim=(-2, -1), keepdim=True) + 1e-2)",
    "{a} * (n := {a}.norm(2, dim=(1, 2), keepdim=True)) / (n.mean(-1, True) + 1e-6)",
    "{a} / ({a}.abs().sum(dim, keepdim=True) + 1)",
    "{a} - {a}.mean((0, -1), keepdim=True)",
    "torch.tanh(p.scalar * {a}) * p.w + p.b",
]
USUAL = ["F.silu({a})", "F.relu({a})", "{a} + z", "{a} * p.w", "{a} * factor"]
ARITHMETIC = [
    *["{a} + {b}"] * 2,
    "{b} + {a}",
    "{a} * {b}",
    "{b} - {a}",
    "{a} * (1 + {b}) + p.sample",
    "2 - {a}",
    "torch.add({a}, other={b}, alpha=2)",
    "torch.addcmul({b}, {a}, p.w, value=0.5)",
    "{a} / ({b} ** 2 + 1)",
    "{a} * F.silu({b})",
    "torch.where(p.mask, {a}, {b})",
    "{a}.add_({b})",
    "{a}.mul_({b})",
    # This is zero only if each step is rounded.
    "{a} + ({a} * {b} - ({a} * {b}).clone()).detach() * 1e15",
]
FUNCTIONS = [
    "F.silu({a}, inplace=True)",
    "{a}.relu_()",
    "F.leaky_relu({a}, negative_slope=0.5, inplace=True)",
    "F.gelu({a})",
    "F.gelu({a}, approximate='tanh')",
    "torch.sigmoid(input={a})",
    "{a}.tanh()",
    "{a} + torch.sin(p.spread * {a}) ** 2 / p.spread",
    "{a}.cos()",
    "{a}.clamp(-0.5, 1)",
    "torch.clamp({a}, min=p.channel)",
    "torch.maximum({a}, {b})",
    "torch.where({a} > 0, {a}, {a} * factor)",
    "{a}.pow(3)",
    "({a}.abs() + 1) ** 0.75",
    "torch.sqrt(input={a}.square() + 1)",
    "(-{a}.square()).exp()",
    "({a} * {a} + 2).log()",
    "1 / ({a} * {a} + 1)",
    "({a}.abs() + 1) ** factor",
    "({a} * {a} + 1) ** -2",
    "factor ** {a}.tanh()",
    "F.hardtanh({a}, -1.0, factor)",
    "F.hardswish({a})",
    "F.elu({a}, factor)",
    "F.elu_({a})",
]
CASTS = [
    "{a}.to(torch.float8_e4m3fn).to({a}.dtype)",
    "{a}.to(torch.float8_e4m3fn).float()",
    "{a}.to(torch.bfloat16).to({a}.dtype)",
    "{a}.to(dtype=torch.float16).type_as({a})",
    "{a}.float()",
    "{a}.double()",
    "{a}.bfloat16()",
    "{a}.to({b})",
]
VIEWS = [
    "{a}[:]",
    "{a}.mT",
    "{a}.mT.contiguous().mT",
    "{a}.contiguous()",
    "{a}.clone()",
    "{a}.detach()",
    "{a}.flatten(2).unflatten(2, {a}.shape[2:])",
    "{a}.view(-1).view({a}.shape)",
    "{a}.reshape(-1).view_as({a})",
    "{a}[:1]",
    "{a}[:1].expand_as({a})",
    "{a}[:, :, ::2]",
    "{a}.contiguous(memory_format=torch.channels_last)",
]
LAYERS = [
    *["convolve({a}, p.filters, p.cb, padding=1)"] * 3,
    "convolve({a}, p.filters[:, :1], padding=1, groups=p.cw.numel())",
    "F.conv_transpose2d({a}, p.filters, padding=1)",
    "F.conv_transpose2d(F.conv2d({a}, p.filters, None, 2, 1), p.filters, None, 2, 1, 1)",
    "convolve({a}, p.filters, padding=2, dilation=2)",
    "convolve({a}, p.filters[..., :1, :1] * factor, p.cb)",
    "convolve({a}, p.filters.chunk(2, 1)[0], padding='same', groups=2)",
    "F.relu(F.batch_norm(convolve({a}, p.filters, padding=1), p.mean, p.var, p.cw, p.cb) + {c})",
    "F.interpolate({a}, scale_factor=2.01)[..., 1::2, 1::2]",
    "F.max_pool3d({a}, 3, 1, 1)",
    "F.channel_shuffle({a}, 2)",
    "F.pad({a}, (1, 1, 1, 1), 'reflect')[..., 2:, :-2]",
    "F.linear({a}, p.matrix, p.b)",
    "F.max_pool2d({a}, 3, 1, 1)",
    "F.avg_pool2d({a}, 3, 1, 1)",
    "F.interpolate(F.avg_pool2d({a}, 2), size={a}.shape[2:])",
    "{a} * F.adaptive_avg_pool2d({a}, 1).sigmoid()",
    "torch.cat([{a}, {c}], 1)[:, ::2]",
    "convolve(torch.cat([{a}, {c}], dim=1), p.filters.repeat(1, 2, 1, 1), padding=1)",
    "F.pad({a}, (1, -1))",
    "F.dropout({a}, 0.25)",
    "F.dropout({a}, 0.25, training=False)",
    "{a} + torch.randn_like({a})",
    "{a}.softmax(dim)",
    "{a} + {c}.sum(dim, keepdim=True)",
    "{a} * {c}.mean()",
]
# A layer that trains takes in only such operands.
BY_CHANNEL = ["F.silu({a})", "{a} * (1 + p.channel) + p.sample", "{a} * p.sample", "{a} * factor"]
# The convolution's kernel takes all three products of these.
TRAINED_LAYERS = [
    *["convolve({a}, p.filters, p.cb, padding=1)"] * 2,
    "convolve({a}, p.filters, padding=1) + {b}",
    "{c}.add_(convolve({a}, p.filters, p.cb, padding=1))",
    "convolve(F.pad({a}, (2, 0, 1, 1)), p.filters * factor)",
    "convolve(F.interpolate({a}, scale_factor=2), p.filters, padding=1)[:, :, ::2, 1::2]",
    "convolve(torch.cat([{a}, {c}], 1), torch.cat([p.filters, -p.filters], 1), padding=1)",
    "convolve({a}, torch._weight_norm(p.filters, p.cw.view(-1, 1, 1, 1)), padding=1)",
    "F.conv_transpose2d({a}, p.filters, p.cb, padding=1)",
]
# Statements that change a tensor under its old name. No pass has a rule for their methods.
EDITS = [
    "{t}.tril_()",
    "{t}.atan_()",
    "{t}.cumsum_(1)",
    "{t}[:, :1].mul_(4)",
    "{t}.mT.asinh_()",
    "{t}.contiguous().neg_()",
    "{t}.data.mul_(3)",
    "{t}[:, 0] = 1",
]
# Statements that stand between a norm and its neighbours, and give no value.
EFFECTS = [
    *EDITS[:4],
    *["{t}.mul_(2)"] * 2,
    "{t} += 1",
    "{t}[0] = 0.5",
    "{t}[..., 1].neg_()",
    "{t}.detach().add_(1)",
    "with torch.no_grad(): {t}.mul_(0.5)",
    "torch.add({t}, 1, out={t})",
    *["F.embedding(p.rows, {t}, max_norm=1)"] * 4,
    "F.dropout({t}, 0.5, inplace=True)",
    "F.batch_norm(z, p.mean, p.var, training=True)",
    "add_hook({c})",
    "torch._dynamo.graph_break()",
]
CONTEXTS = [
    "torch.no_grad()",
    "torch.enable_grad()",
    "torch.autocast('cpu', torch.bfloat16)",
    "torch.autocast('cpu', enabled=False)",
]
BROADCAST = ["p.w", "p.channel", "p.channel[0]", "p.sample", "p.position", "p.scalar", "p.w[None]"]
OVERLAPS = [("z", "x"), ("z", "x"), ("w", "x"), ("w", "z"), ("cw", "z"), ("b", "w"), ("cb", "cw")]

# Equal sizes let a mistaken axis give wrong values where it would otherwise raise.
SHAPES = [
    (2, 6, 4, 8),
    (2, 6, 4, 8),
    (4, 4, 4, 4),
    (1, 6, 5, 5),
    (2, 8, 6, 6),
    (2, 6, 8),
    (2, 6, 6),
    (6, 8),
    (6, 6),
]
# From this size on, the back end also makes sums and maps that have no norm.
LARGE_SHAPES = [(2, 8, 32, 32), (2, 6, 35, 41), (4, 64, 70), (128, 130)]


class Mix(NamedTuple):
    """How likely each ingredient is. Most faults need several at once, so each program leans."""

    effect: float = 0.1
    edit: float = 0.05  # of the very value that a norm or a convolution reads next
    cast: float = 0.1
    layer: float = 0.2
    checkpoint: float = 0.03
    residual: float = 0.2
    second_reader: float = 0.2
    permutation: float = 0.4
    overlap: float = 0.1
    training: float = 0.7
    convolves: bool = False  # before every norm
    trains_layers: bool = False  # after every norm


MIXES = [
    Mix(),
    *[Mix(effect=0.8, overlap=0.6, training=0.2, residual=0.1)] * 2,
    Mix(cast=0.7),
    Mix(edit=0.8, layer=0.6, training=0.3),
    Mix(layer=0.9, training=0.1),
    Mix(layer=0.9, permutation=0.2),
    Mix(checkpoint=0.7, training=1),
    Mix(residual=0.9, second_reader=0.7, training=0.9),
    Mix(permutation=1, residual=0.5, second_reader=0.5),
]


class _Writer:
    """Keeps each drawn line with which the program still runs eagerly, and is well conditioned."""

    def __init__(self, draws, mix, program):
        self.draws, self.mix, self.program, self.values = draws, mix, program, ["z", "x"]

    def recently_read(self):
        code = " ".join(line.code.split(" = ")[-1] for line in self.program.lines[-2:])
        names = re.findall(r"\b(?:[xz]|v\d+|p\.\w+)\b", code) or ["x"]
        if overlap := self.program.calls[-1].overlap:
            pair = [name if name in ("x", "z") else f"p.{name}" for name in overlap]
            for read, other in pair, pair[::-1]:
                if read in names:
                    return [other]
        return names

    def fill(self, template, latest=None):
        choose, recent = self.draws.choice, self.values[-3:]
        operands = self.values if self.draws.random() < 0.4 else BROADCAST
        a, t = latest or self.values[-1], choose(self.recently_read())
        return template.format(a=a, b=choose(operands), c=choose(recent), t=t)

    def keep(self, line):
        returned = (line.name,) if line.name else self.program.returned
        longer = replace(self.program, lines=(*self.program.lines, line), returned=returned)
        if not is_well_conditioned(longer):
            return False
        self.program = longer
        if line.name:
            self.values.append(line.name)
        return True

    def assign(self, expression):
        name = f"v{len(self.values) - 1}"
        code = f"{name} = {expression}"
        if self.draws.random() < 0.05:
            code = f"with {self.draws.choice(CONTEXTS)}: {code}"
        return self.keep(Line(code, name, self.values[-1]))

    def step(self, templates):
        any(self.assign(self.fill(self.draws.choice(templates))) for _ in range(4))

    def effect(self):
        any(self.keep(Line(self.fill(self.draws.choice(EFFECTS)))) for _ in range(4))

    def edit(self):
        """Changes the latest value, which may be a cast that a call could skip."""
        if self.draws.random() < 0.4:
            self.step(["{a}.half()"])
            self.step(["{a}.float()"])
        for _ in range(4):
            if self.keep(Line(self.draws.choice(EDITS).format(t=self.values[-1]))):
                return

    def neighbour(self):
        if self.draws.random() < self.mix.cast:
            self.step(CASTS)
        elif self.mix.trains_layers and self.draws.random() < 0.8:
            self.step(self.draws.choice([BY_CHANNEL, FUNCTIONS]))
        else:
            self.step(self.draws.choices([USUAL, ARITHMETIC, FUNCTIONS, VIEWS], [4, 3, 3, 1])[0])

    def checkpointed(self, norms):
        region = self.fill(self.draws.choice(norms).replace("n :=", ""), "t")
        region = self.draws.choice(["{}", "F.silu({})", "F.dropout({}, 0.25)"]).format(region)
        call = f"checkpoint(lambda t: {region}, {self.values[-1]}, use_reentrant=False)"
        return self.assign(call)

    def phrase(self):
        """A norm, with what stands before and after it."""
        chance, mix = self.draws.random, self.mix
        if mix.convolves:
            self.step([layer for layer in LAYERS if "conv" in layer])
        if chance() < mix.layer:
            self.step(self.draws.choice([LAYERS, LAYERS, VIEWS]))
        follows_a_sum = chance() < mix.residual
        if follows_a_sum:
            self.step(["{a} + z", "z + {a}", "{a} * p.w + z"])
        elif chance() < 0.25:
            self.neighbour()
        if chance() < mix.effect / 2:
            self.effect()
        if chance() < mix.edit:
            self.edit()
        norms = RARE_NORMS if chance() < 0.2 else NORMS
        if follows_a_sum and chance() < 0.5:
            norms = [norm for norm in NORMS if norm.startswith(("F.layer_norm", "F.rms_norm"))]
        if self.program.calls[-1].dim != self.program.calls[0].dim and chance() < 0.6:
            norms = [norm for norm in NORMS + RARE_NORMS if re.search(r"\bdim[,)]", norm)]
        if mix.trains_layers and chance() < 0.7:
            norms = [norm for norm in NORMS if re.search("(group|batch|instance)_norm", norm)]
        if chance() > mix.checkpoint or not self.checkpointed(norms):
            self.step(norms)
        for _ in range(self.draws.choice([0, 1, 1, 2, 2, 3])):
            if chance() < mix.effect:
                self.effect()
            self.neighbour()
        if mix.trains_layers:
            if chance() < mix.effect / 2:
                self.effect()
            self.step(TRAINED_LAYERS)
            if chance() < mix.effect:
                self.effect()


def _draw_order(draws, mix, rank):
    """The axes from outermost to innermost in memory."""
    planar = tuple(range(rank))
    channels_last, transposed = (0, *planar[2:], 1), (*planar[:-2], rank - 1, rank - 2)
    shuffled = tuple(draws.sample(planar, rank))
    is_permuted = draws.random() < mix.permutation
    return draws.choice([channels_last, transposed, shuffled]) if is_permuted else planar


def _draw_arguments(draws, mix, shapes):
    shape, names = draws.choice(shapes), ["x", "z", *parameter_names()]
    x_order = _draw_order(draws, mix, len(shape))
    some = [name for name in names if draws.random() < 0.5]
    trained = draws.choice([names, names, names[2:], some]) if draws.random() < mix.training else []
    return Arguments(
        shape=shape,
        x_order=x_order,
        z_order=x_order if draws.random() < 0.7 else _draw_order(draws, mix, len(shape)),
        trained=tuple(trained),
        is_grad_enabled=draws.random() < 0.85,
    )


def _draw_later_arguments(draws, mix, first):
    changes = [
        *[{"dim": -1}] * 2,
        *[{"factor": 0.25}] * 2,
        {"shape": (first.shape[0] + 1, *first.shape[1:])},
        {"shape": (*first.shape[:2], *(draws.choice([2, 3, 9]) for _ in first.shape[2:]))},
        {"x_order": _draw_order(draws, mix, len(first.shape))},
        {"is_grad_enabled": not first.is_grad_enabled},
    ]
    return replace(first, **draws.choice(changes))


def draw(seed, convolves=False, trains_layers=False):
    draws = random.Random(seed)
    mix = draws.choice(MIXES)._replace(convolves=convolves, trains_layers=trains_layers)
    shapes = SHAPES if seed % 4 else LARGE_SHAPES
    if trains_layers:
        mix = mix._replace(training=1, cast=mix.cast / 4, second_reader=mix.second_reader / 3)
        # PyTorch's batch norm has wrong gradients for one channels-last sample with odd strides.
        shapes = [shape for shape in shapes if len(shape) == 4 and shape[0] > 1]
    first = _draw_arguments(draws, mix, shapes)
    if draws.random() < mix.overlap:
        calls = first, replace(first, overlap=draws.choice(OVERLAPS))
    elif draws.random() < 0.5:
        calls = first, _draw_later_arguments(draws, mix, first)
    else:
        calls = (first,)
    dtype, autocasts = draws.choices(
        [(torch.float64, False), (torch.float32, False), (torch.float32, True)], [6, 3, 1]
    )[0]
    freezes = not first.trained and draws.random() < 0.6
    if freezes:
        dtype = torch.float32  # Only that is packed.
    if trains_layers:  # The kernel wants parameters, which a program has only if it freezes.
        dtype, autocasts, freezes = torch.float32, False, True
    program = Program(calls, dtype, autocasts, recomputes=draws.random() < 0.1, freezes=freezes)
    writer = _Writer(draws, mix, program)
    for _ in range(draws.choice([1, 2, 2, 3])):
        writer.phrase()
    read_again = [name for name in writer.values[2:-1] if draws.random() < mix.second_reader]
    program = replace(writer.program, returned=(writer.values[-1], *read_again))
    return program if is_well_conditioned(program) else writer.program
