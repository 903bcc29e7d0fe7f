"""`normkit bench --models`: whole models in eager PyTorch, patched, and with the back end."""

import argparse
import copy
import importlib
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from rich.console import Console
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from normkit._command.bench import contenders, model_report, serving
from normkit._command.bench.architectures import MODELS, ONE_SAMPLE, Model
from normkit._command.bench.results import ModelRow, machine, save
from normkit._cpu import target
from normkit.torch import backend, patch
from normkit.torch._graph import report
from normkit.torch._tools import observing, timing
from normkit.torch._tools.memory import allocated, quiet_profile

PADDLE_MODELS = ("alexnet", "decoder", "vocoder")
_BRIEF_ROUNDS = 6
_FULL_ROUNDS = 12
# The operators whose time no norm can change.
_HEAVY = re.compile(r"(aten|mkldnn|mkl)::.*(conv|mm$|linear$|matmul|attention|pool)")


def _output(model: serving.Forward, inputs: Sequence[Tensor]) -> Tensor:
    result = model(*inputs)
    y: Tensor = result if isinstance(result, Tensor) else result[0]
    return y


def step(model: nn.Module, inputs: Sequence[Tensor]) -> None:
    """Forward, and in training backward too. An optimizer would cost everyone the same."""
    y = _output(model, inputs)
    if y.requires_grad:
        y.float().square().mean().backward()
        model.zero_grad()


def _outside(call: Callable[[], object]) -> float:
    """Its seconds outside convolutions, matrix products, attention and pooling, on the CPU."""
    with quiet_profile() as profile:
        seconds = timing.seconds_of(call)
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    spans = sorted(
        (event.start_ns(), event.end_ns()) for event in events if _HEAVY.match(event.name())
    )
    counted_until = 0  # Spans nest, and no moment may count twice.
    for start, end in spans:
        if end > counted_until:
            seconds -= (end - max(start, counted_until)) / 1e9
            counted_until = end
    return seconds


def _twin(model: nn.Module) -> nn.Module:
    """With the same parameters, so that many contenders fit in memory and in the caches."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def checkpointed(model: nn.Module, block: str) -> nn.Module:
    for module in model.modules():
        if type(module).__name__ == block:
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    return model


def compiled(model: nn.Module, **keywords: Any) -> nn.Module:
    return cast(nn.Module, torch.compile(model, **keywords))


def _variants(
    native: nn.Module, model: Model, is_training: bool, with_inductor: bool, is_full: bool
) -> dict[str, nn.Module]:
    """The contenders, by their names in the results."""
    torch.compiler.reset()
    variants = {
        "eager": native,
        "normkit": patch(_twin(native)),
        "backend": compiled(native, backend=backend),
    }
    if is_training:
        variants["recompute"] = compiled(native, backend=backend, options={"recompute": True})
    else:
        variants["freeze"] = compiled(native, backend=backend, options={"freeze": True})
    if is_training and model.block:
        variants["checkpoint"] = checkpointed(_twin(native), model.block)
    if with_inductor:
        variants["compile"] = compiled(native)
    if with_inductor and is_full:
        variants["backend+inductor"] = compiled(
            native, backend=backend, options={"then": "inductor"}
        )
    for variant in variants.values():
        variant.train(is_training)
    return variants


def build(model: Model, dtype: str, device: str) -> tuple[nn.Module, Sequence[Tensor]]:
    """As people load it: planar, with no conversion by hand."""

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(device, getattr(torch, dtype) if tensor.is_floating_point() else None)

    torch.manual_seed(0)
    native, inputs = model.build()
    for parameter in native.parameters():
        parameter.data = convert(parameter.data)
    for module in native.modules():  # Replaced whole: a view would keep a base of the old dtype.
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, convert(buffer))
    return native, [convert(x) for x in inputs]


def _serving_peers(
    model: Model,
    native: nn.Module,
    inputs: Sequence[Tensor],
    dtype: str,
    options: argparse.Namespace,
) -> dict[str, serving.Forward]:
    peers = {}
    has_much_to_fold = ONE_SAMPLE in model.modes
    if (options.peers is None or "compile" in options.peers) and (has_much_to_fold or options.full):
        peers["compile+freezing"] = serving.frozen_inductor(_twin(native), inputs)
    is_wanted = options.peers is None or "onnxruntime" in options.peers
    can_run = (options.device, dtype) == ("cpu", "float32")
    if is_wanted and can_run and contenders.is_installed("onnxruntime"):
        try:
            peers["onnxruntime"] = serving.onnx_runtime(_twin(native), inputs)
        except Exception as error:  # Not every model can be exported, and the rest still counts.
            warnings.warn(f"ONNX Runtime is left out: {error}", stacklevel=1)
    return peers


def _measure(model: Model, mode: str, dtype: str, options: argparse.Namespace) -> ModelRow:
    native, inputs = build(model, dtype, options.device)
    if mode == ONE_SAMPLE:
        inputs = [x[:1].clone() for x in inputs]
    is_training = mode == "training"
    with_inductor = options.peers is None or "compile" in options.peers
    variants = _variants(native, model, is_training, with_inductor, options.full)
    outputs = {name: partial(_output, variant, inputs) for name, variant in variants.items()}
    steps: dict[str, Callable[[], object]] = {
        name: partial(step, variant, inputs) for name, variant in variants.items()
    }
    peers = {} if is_training else _serving_peers(model, native, inputs, dtype, options)
    steps |= {name: partial(_output, peer, inputs) for name, peer in peers.items()}
    with torch.set_grad_enabled(is_training):
        with report.findings() as findings:
            true = outputs["eager"]().detach().float()
            found = [outputs[name]().detach().float() for name in ("normkit", "backend")]
        if not is_training:
            found.append(outputs["freeze"]().float())
        samples = timing.interleaved(steps, _FULL_ROUNDS if options.full else _BRIEF_ROUNDS)
        norms = [site.seconds(is_training) for site in observing.observe(outputs["normkit"])]
        profiled = ("eager", "normkit", "backend") if options.device == "cpu" else ()
        kept, peak = {}, {}
        for name in variants if is_training else ():
            kept[name], _ = allocated(outputs[name], options.device)
            _, peak[name] = allocated(steps[name], options.device)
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
            "kept": kept,
            "peak": peak,
            "difference": max(float((y - true).abs().max() / true.abs().max()) for y in found),
        }


def _runs(options: argparse.Namespace) -> Iterator[tuple[Model, str, str]]:
    # Without bfloat16 arithmetic, slow convolutions would hide everything.
    has_bfloat16 = options.device != "cpu" or target.HAS_BFLOAT16
    default_dtypes = ["float32", "bfloat16"] if has_bfloat16 else ["float32"]
    for model in MODELS:
        for dtype in options.dtypes or default_dtypes:
            for mode in model.modes:
                if all(word in f"{model.name} {mode}" for word in options.words):
                    yield model, mode, dtype


def main(options: argparse.Namespace, console: Console) -> None:
    rows: list[ModelRow] = []
    for model, mode, dtype in _runs(options):
        if "16" in dtype and options.device == "cpu" and not model.has_16_bits_on_cpu:
            console.print(f"PyTorch cannot run {model.name}, {mode}, in {dtype} on a CPU")
            continue
        console.print(f"Measuring {model.name}, {mode}, {dtype}", highlight=False)
        rows.append(_measure(model, mode, dtype, options))
        save(options, "models", rows)  # So that a long run that is cut short leaves its rows.
    has_paddle = options.device == "cpu" and contenders.is_installed("paddle")
    paddle_models = PADDLE_MODELS if has_paddle else ()
    for name, mode in itertools.product(paddle_models, ("inference", "training")):
        if all(word in f"paddle-{name} {mode}" for word in options.words):
            console.print(f"Measuring {name} in Paddle, {mode}", highlight=False)
            measure = importlib.import_module("normkit._command.bench.paddle_models").measure
            rows.append(measure(name, mode, _FULL_ROUNDS if options.full else _BRIEF_ROUNDS))
            save(options, "models", rows)
    if not rows:
        raise SystemExit(
            f"normkit bench: no model that can run has all of {options.words} in its name"
        )
    model_report.show(rows, console, options.targets)
    if options.plot:
        from normkit._command.bench.plot import save_model_plot

        save_model_plot(rows, machine(options.device), options.plot)
