"""Norms and their neighbours as people write them, each with the calls that stand for it.

Every function takes `x` and `z` of shape (N, C, H, W), and a namespace `p` of parameters.
"""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F

N, C, H, W = 2, 8, 5, 12
WRITTEN_NORMS = {}


def parameters(dtype=torch.float32):
    shapes = dict(
        w=[W], b=[W], cw=[C], cb=[C], per_sample=[N, C], scale=[N, 1, 1, W], shift=[N, 1, 1, W]
    )
    found = {name: (torch.randn(shape) / 4 + 1).to(dtype) for name, shape in shapes.items()}
    buffers = dict(mean=torch.randn(C).to(dtype), var=(torch.rand(C) + 1).to(dtype))
    return SimpleNamespace(**{n: torch.nn.Parameter(t) for n, t in found.items()}, **buffers)


def becomes(*calls):
    def register(function):
        WRITTEN_NORMS[function.__name__] = function, list(calls)
        return function

    return register


def channel(vector):
    return vector[:, None, None]


@becomes("rms_norm + mul")
def widened_rms(x, z, p):
    h = x.to(torch.float32)
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return p.w * h.to(x.dtype)


@becomes("rms_norm + mul")
def one_plus_weight(x, z, p):
    h = x.float()
    return (h * (h.square().mean(3, True) + 1e-6).rsqrt() * (1.0 + p.w.float())).type_as(x)


@becomes("rms_norm + mul")
def divided_rms(x, z, p):
    return x / torch.sqrt(1e-5 + torch.mean(x * x, dim=-1, keepdim=True)) * p.w


@becomes("rms_norm + mul")
def rms_by_a_power(x, z, p):
    return p.w * (x * ((x**2).sum(-1, keepdim=True) / W + 1e-5) ** -0.5)


@becomes("rms_norm + mul")
def rms_in_place(x, z, p):
    h = x * x.pow(2).mean(-1, keepdim=True).add_(1e-5).rsqrt_()
    h *= p.w
    return h


@becomes("rms_norm + mul + silu")
def gate_after(x, z, p):
    h = x.float()
    h = p.w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
    return (h * F.silu(z.float())).to(x.dtype)


@becomes("rms_norm + silu + mul")
def gate_before(x, z, p):
    h = x.float() * F.silu(z.to(torch.float32))
    return p.w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@becomes("layer_norm + mul + add + gelu")
def over_channels(x, z, p):
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return F.gelu(channel(p.cw) * ((x - mean) / torch.sqrt(variance + 1e-6)) + channel(p.cb))


@becomes("layer_norm + mul")
def by_variance(x, z, p):
    variance = torch.var(x, dim=1, unbiased=False, keepdim=True)
    return (x - x.mean(dim=1, keepdim=True)) * (variance + 1e-5).rsqrt() * p.cw.view(1, C, 1, 1)


@becomes("layer_norm + gelu_tanh")
def between_permutes(x, z, p):
    h = F.layer_norm(x.permute(0, 2, 3, 1), (C,), p.cw, p.cb).permute(0, 3, 1, 2)
    return F.gelu(h, approximate="tanh")


@becomes("layer_norm")
def between_transposes(x, z, p):
    return F.layer_norm(x.transpose(1, -1), (C,), p.cw).transpose(-1, 1)


@becomes("layer_norm + mul + add")
def modulated(x, z, p):
    return F.layer_norm(x, (W,)) * (1 + p.scale) + p.shift


@becomes("rms_norm + add")
def after_a_sum(x, z, p):
    total = x + z
    return F.rms_norm(total, (W,), p.w, 1e-6), total.sin()


@becomes("batch_norm + add + relu")
def end_of_a_block(x, z, p):
    h = F.batch_norm(x, p.mean, p.var, p.cw, p.cb, True)
    h += z
    return F.relu(h, inplace=True)


@becomes("batch_norm + relu6")
def inference_statistics(x, z, p):
    return F.hardtanh(F.batch_norm(x, p.mean, p.var, p.cw, p.cb), 0.0, 6.0, True)


@becomes("map + mul + add + relu")
def frozen(x, z, p):
    scale = p.cw.reshape(1, -1, 1, 1) * (p.var.reshape(1, -1, 1, 1) + 1e-5).rsqrt()
    return (x * scale + (p.cb.reshape(1, -1, 1, 1) - p.mean.reshape(1, -1, 1, 1) * scale)).relu()


@becomes("map + sub + div + mul + add + hardswish")
def frozen_as_defined(x, z, p):
    h = (x - channel(p.mean)) / torch.sqrt(channel(p.var) + 1e-5)
    return F.hardswish(h * channel(p.cw) + channel(p.cb))


@becomes("instance_norm + leaky_relu")
def instances(x, z, p):
    return F.leaky_relu(F.instance_norm(x, weight=p.cw, bias=p.cb), 0.2, True)


@becomes("group_norm + elu")
def audio_codec(x, z, p):
    return F.elu(F.group_norm(x, 1, p.cw, p.cb))


@becomes("group_norm + add + sigmoid + mul")
def time_embedding(x, z, p):
    h = F.group_norm(x + p.per_sample[:, :, None, None], 2, p.cw, p.cb)
    return h * torch.sigmoid(h)


@becomes("group_norm + mul + add + mish")
def modulated_groups(x, z, p):
    per_sample = p.per_sample[..., None, None]
    return F.mish(F.group_norm(x, 4, p.cw, p.cb) * (per_sample + 1) + per_sample.cos())


@becomes("normalize + mul + add + silu")
def video_rms(x, z, p):
    return F.silu(F.normalize(x, dim=1) * math.sqrt(C) * channel(p.cw) + 0.0)


@becomes("normalize")
def by_its_norm(x, z, p):
    return x / x.norm(p=2, dim=-1, keepdim=True).clamp(min=1e-6)


@becomes("normalize")
def by_its_vector_norm(x, z, p):
    return x / torch.linalg.vector_norm(x, dim=1, keepdim=True)


@becomes("rms_norm")
def by_its_sum_of_squares(x, z, p):
    return x * torch.rsqrt((x * x).sum(dim=-1, keepdim=True) + 1e-6)


@becomes("local_response_norm")
def local_response(x, z, p):
    return F.local_response_norm(x.float(), 3, 0.5)


@becomes("renorm")
def limited(x, z, p):
    return x.renorm(2, 1, 10.0)


@becomes("instance_norm + mul + add + sin + square")
def snake(x, z, p):
    per_sample, alpha = p.per_sample[..., None, None], channel(p.cw)
    h = (1 + per_sample) * F.instance_norm(x) + per_sample.cos()
    return h + (1 / alpha) * torch.sin(alpha * h) ** 2


@becomes("sum + gelu", "map + gelu + mul + add")
def global_response(x, z, p):
    h = F.gelu(x)
    length = torch.linalg.vector_norm(h, ord=2, dim=(1, 2), keepdim=True)
    return p.w * (h * (length / (length.mean(dim=-1, keepdim=True) + 1e-6))) + p.b + h


@becomes("group_norm + mul + add + silu")
def per_pixel(x, z, p):
    return F.silu(F.group_norm(x, 2, p.cw, p.cb) * z.flip(0) + z.flip(1))


@becomes("layer_norm + mul + add")
def layer_scale(x, z, p):
    total = z * p.b + x
    return F.layer_norm(total, (W,), p.w), total.flip(0)


@becomes("rms_norm + silu + mul")
def gated_groups(x, z, p):
    h = (x.float() * F.silu(z.float())).view(N, C, H, 3, W // 3)
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return p.w * h.view(N, C, H, W).to(x.dtype)


@becomes("map + mul + tanh + add")
def dynamic_tanh(x, z, p):
    return torch.tanh(p.cw[0] * x) * p.w + p.b


@becomes("layer_norm + masked_fill")
def masked(x, z, p):
    return F.layer_norm(x, (W,)).masked_fill(z[..., :1] > 0, 0.0)


# These only resemble norms.


@becomes("map + sub + div")
def unbiased(x, z, p):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()


@becomes()
def eps_outside_the_root(x, z, p):
    return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.5)


@becomes()
def by_another_tensor(x, z, p):
    return x * torch.rsqrt(z.pow(2).mean(-1, keepdim=True) + 1e-6)


@becomes()
def statistic_read_again(x, z, p):
    rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x * rstd, rstd


@becomes()
def detached_statistic(x, z, p):
    return x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 1e-6)
