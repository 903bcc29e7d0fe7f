"""`normkit bench --models`: whole models in eager PyTorch, patched, and with the back end."""

import argparse
import copy
import importlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from rich.console import Console
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from normkit._bench import contenders, model_report
from normkit._bench.architectures import MODELS, Model
from normkit._bench.report import Row
from normkit._bench.results import save
from normkit._cpu import target
from normkit.torch import backend, patch
from normkit.torch._graph import rewrite
from normkit.torch._tools import observing, timing
from normkit.torch._tools.memory import allocated, quiet_profile

PADDLE_MODELS = ("resnet50", "densenet121")
_BRIEF_ROUNDS, _FULL_ROUNDS = 6, 12
_HEAVY = re.compile(r"(aten|mkldnn|mkl)::.*(conv|mm$|linear$|matmul|attention|pool)")
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _output(model: Any, inputs: Sequence[Tensor]) -> Tensor:
    result = model(*inputs)
    y: Tensor = result if isinstance(result, Tensor) else result[0]
    return y


def step(model: Any, inputs: Sequence[Tensor]) -> None:
    """Forward, and in training backward too. An optimizer would cost everyone the same."""
    y = _output(model, inputs)
    if y.requires_grad:
        y.float().square().mean().backward()
        model.zero_grad()


def _outside(call: Callable[[], Any]) -> float:
    """Its seconds outside convolutions, matrix products, attention and pooling, on the CPU."""
    with quiet_profile() as profile:
        seconds = timing.seconds_of(call)
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    spans, reached = sorted((e.start_ns(), e.end_ns()) for e in events if _HEAVY.match(e.name())), 0
    for start, end in spans:  # They nest.
        seconds, reached = seconds - max(end - max(start, reached), 0) / 1e9, max(end, reached)
    return seconds


def _twin(model: nn.Module) -> nn.Module:
    """With the same parameters, so that many contenders fit in memory and in the caches."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _checkpointed(model: nn.Module, block: str) -> nn.Module:
    for module in model.modules():
        if type(module).__name__ == block:
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    return model


def _field(
    stock: nn.Module, model: Model, is_training: bool, with_inductor: bool
) -> dict[str, Any]:
    torch.compiler.reset()
    field = {
        "eager": stock,
        "normkit": patch(_twin(stock)),
        "backend": torch.compile(stock, backend=backend),
    }
    if is_training:
        field["recompute"] = torch.compile(stock, backend=backend, options={"recompute": True})
    if is_training and model.block:
        field["checkpoint"] = _checkpointed(_twin(stock), model.block)
    if with_inductor:
        field["compile"] = torch.compile(stock)
        field["backend+inductor"] = torch.compile(
            stock, backend=backend, options={"then": "inductor"}
        )
    for contender in field.values():
        contender.train(is_training)  # type: ignore[attr-defined]
    return field


def _build(model: Model, dtype: str, device: str) -> tuple[nn.Module, Sequence[Tensor]]:
    """In 16 bits, images and filters are channels-last."""

    def convert(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.to(device)
        layout = _FORMATS.get(tensor.ndim) if "16" in dtype else None
        return tensor.to(
            device, getattr(torch, dtype), memory_format=layout or torch.preserve_format
        )

    torch.manual_seed(0)
    stock, inputs = model.build()
    for parameter in stock.parameters():
        parameter.data = convert(parameter.data)
    for module in stock.modules():  # Replaced whole: a view would keep a base of the old dtype.
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, convert(buffer))
    return stock, [convert(x) for x in inputs]


def _measure(model: Model, mode: str, dtype: str, options: argparse.Namespace) -> Row:
    stock, inputs = _build(model, dtype, options.device)
    is_training = mode == "training"
    field = _field(stock, model, is_training, options.peers is None or "compile" in options.peers)
    outputs = {name: partial(_output, contender, inputs) for name, contender in field.items()}
    steps = {name: partial(step, contender, inputs) for name, contender in field.items()}
    with torch.set_grad_enabled(is_training):
        with rewrite.findings() as findings:
            true, *found = (
                outputs[name]().detach().float() for name in ("eager", "normkit", "backend")
            )
        samples = timing.interleaved(steps, _FULL_ROUNDS if options.full else _BRIEF_ROUNDS)
        norms = [site.seconds(is_training) for site in observing.observe(outputs["normkit"])]
        profiled = ("eager", "normkit", "backend") if options.device == "cpu" else ()
        return {
            "model": model.name,
            "pretrained": model.is_pretrained,
            "mode": mode,
            "dtype": dtype,
            "seconds": timing.medians(samples),
            "samples": samples,
            "norms": {when: sum(site[when] for site in norms) for when in ("before", "after")},
            "outside": {name: min(_outside(steps[name]) for _ in range(2)) for name in profiled},
            "fused": sum(not finding.problem for finding in findings),
            "left": sum(bool(finding.problem) for finding in findings),
            "kept": {name: allocated(call, options.device)[0] for name, call in outputs.items()},
            "peak": {name: allocated(call, options.device)[1] for name, call in steps.items()},
            "difference": max(float((y - true).abs().max() / true.abs().max()) for y in found),
        }


def _runs(options: argparse.Namespace) -> Iterator[tuple[Model, str, str]]:
    # Without bfloat16 arithmetic, slow convolutions would hide everything.
    has_bfloat16 = options.device != "cpu" or target.HAS_BFLOAT16
    for model in MODELS:
        for dtype in options.dtypes or ["float32", "bfloat16"][: 1 + has_bfloat16]:
            for mode in model.modes:
                if all(word in f"{model.name} {mode}" for word in options.words):
                    yield model, mode, dtype


def main(options: argparse.Namespace, console: Console) -> None:
    rows: list[Row] = []
    for model, mode, dtype in _runs(options):
        if "16" in dtype and options.device == "cpu" and not model.has_16_bits_on_cpu:
            console.print(f"PyTorch cannot run {model.name}, {mode}, in {dtype} on a CPU")
            continue
        console.print(f"Measuring {model.name}, {mode}, {dtype}", highlight=False)
        rows.append(_measure(model, mode, dtype, options))
        save(options, "models", rows)  # So that a long run that is cut short leaves its rows.
    has_paddle = options.device == "cpu" and contenders.is_installed("paddle")
    for name, mode in itertools.product(PADDLE_MODELS * has_paddle, ("inference", "training")):
        if all(word in f"paddle-{name} {mode}" for word in options.words):
            console.print(f"Measuring {name} in Paddle, {mode}", highlight=False)
            measure = importlib.import_module("normkit._bench.paddle_models").measure
            rows.append(measure(name, mode, _FULL_ROUNDS if options.full else _BRIEF_ROUNDS))
            save(options, "models", rows)
    if not rows:
        raise SystemExit(
            f"normkit bench: no model that can run has all of {options.words} in its name"
        )
    model_report.show(rows, console, options.targets)
