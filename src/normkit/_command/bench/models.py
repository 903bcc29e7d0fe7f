"""`normkit bench --models` times whole models in eager PyTorch, patched, and with the back end."""

import argparse
import copy
import itertools
import re
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, cast

import torch
from rich.console import Console
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from normkit._command.bench import contenders, model_report, serving
from normkit._command.bench.architectures import MODELS, ONE_SAMPLE, TARGETS, Model
from normkit._command.bench.results import ModelRow, collect, machine
from normkit._command.bench.serving import Forward, first_output
from normkit._command.bench.workloads import matches
from normkit._cpu import target
from normkit.torch import backend, patch
from normkit.torch._graph import report
from normkit.torch._kernels import scratch
from normkit.torch._tools import observing, timing
from normkit.torch._tools.memory import allocated, quiet_profile

PADDLE_MODELS = ("alexnet", "decoder", "vocoder")
# No norm can change the time of the operators that match this.
_HEAVY = re.compile(r"(aten|mkldnn|mkl|normkit)::.*(conv|mm$|linear$|matmul|attention|pool)")
# A peer's result may differ this much from eager's, which shows an engine that computes in 16 bits.
_TOLERANCE = 1e-3
# In 16 bits, and in a GPU's TF32, a deep model's rounding hides all but gross errors.
_COARSE_TOLERANCE = 0.5
_TRAINING_TARGETS = "training", "less_peak"


def step(model: Any, inputs: Sequence[Tensor]) -> None:
    """Runs the forward pass, and in training the backward pass too.

    An optimizer would cost every contender the same, so there is none.
    """
    y = first_output(model, inputs)
    if y.requires_grad:
        y.float().square().mean().backward()
        model.zero_grad()


def _outside(call: Callable[[], object]) -> float:
    """Returns a call's CPU seconds outside convolutions, matrix products, attention and pooling."""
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


def _rounds(options: argparse.Namespace) -> int:
    return 12 if options.full else 6


def _wants(peer: str, options: argparse.Namespace) -> bool:
    return options.peers is None or peer in options.peers


def _twin(model: nn.Module) -> nn.Module:
    """Copies a model but shares its parameters, so that many contenders fit in memory and cache."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def checkpointed(model: nn.Module, block: str) -> nn.Module:
    for module in model.modules():
        if type(module).__name__ == block:
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    return model


def compiled(model: nn.Module, **keywords: Any) -> nn.Module:
    return cast(nn.Module, torch.compile(model, **keywords))


def _variants(
    native: nn.Module, model: Model, is_training: bool, options: argparse.Namespace
) -> dict[str, nn.Module]:
    """Returns the contenders other than the peers, by their names in the results."""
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
    if _wants("compile", options) and options.full:
        then = {"then": "inductor"}
        variants["backend+inductor"] = compiled(native, backend=backend, options=then)
    for variant in variants.values():
        variant.train(is_training)
    return variants


def build(model: Model, dtype: str, device: str) -> tuple[nn.Module, Sequence[Tensor]]:
    """Builds a model and its inputs as people load them: planar, with no conversion by hand."""

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(device, getattr(torch, dtype) if tensor.is_floating_point() else None)

    torch.manual_seed(0)
    native, inputs = model.build()
    for parameter in native.parameters():
        parameter.data = convert(parameter.data)
    # Buffers are replaced whole, since a view would keep a base of the old dtype.
    for module in native.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, convert(buffer))
    return native, [convert(x) for x in inputs]


def _difference(y: Tensor, true: Tensor) -> float:
    return float((y.detach().float() - true).abs().max() / true.abs().max())


def _peers(
    model: Model, native: nn.Module, inputs: Sequence[Tensor], options: argparse.Namespace
) -> dict[str, Forward]:
    """Returns the wanted peers that can run the model and agree with eager, and warns of others."""
    true = first_output(native, inputs).detach()
    is_cpu_float32 = true.is_cpu and true.dtype == torch.float32
    tolerance = _TOLERANCE if is_cpu_float32 else _COARSE_TOLERANCE
    makers: dict[str, Callable[[], Forward]] = {}
    if _wants("channels_last", options) and serving.has_channels_last(native):
        makers["channels_last"] = partial(serving.channels_last, native)
    if _wants("compile", options):
        makers["compile"] = partial(compiled, native)
        has_much_to_fold = ONE_SAMPLE in model.modes
        if not native.training and (has_much_to_fold or options.full):
            makers["compile+freezing"] = partial(serving.frozen_inductor, _twin(native), inputs)
    peers = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        exported = cache(lambda: serving.export(_twin(native), inputs, folder))
        for name in serving.ENGINES if is_cpu_float32 and not native.training else ():
            if _wants(name, options) and contenders.is_installed(name):
                makers[name] = partial(lambda engine: engine(exported()), serving.ENGINES[name])
        for name, make in makers.items():
            try:
                peer = make()
                difference = _difference(first_output(peer, inputs), true.float())
                if not difference <= tolerance:
                    raise ValueError(f"its result is off by {difference:.1e}")
                step(peer, inputs)  # A backward pass can fail too.
                peers[name] = peer
            except Exception as error:  # Not every peer runs every model, and the rest still count.
                warnings.warn(f"{name} is left out of {model.name}: {error}", stacklevel=1)
    return peers


def _inference_peaks(steps: Mapping[str, Callable[[], object]], device: str) -> dict[str, int]:
    peaks = {name: allocated(steps[name], device).peak for name in ("eager", "backend")}
    # The buffers that a frozen model keeps between calls count only if this call allocates them.
    scratch.release()
    return peaks | {"freeze": allocated(steps["freeze"], device).peak}


def _measure(model: Model, mode: str, dtype: str, options: argparse.Namespace) -> ModelRow:
    native, inputs = build(model, dtype, options.device)
    if mode == ONE_SAMPLE:
        inputs = [x[:1].clone() for x in inputs]
    is_training = mode == "training"
    variants = _variants(native, model, is_training, options)
    with torch.set_grad_enabled(is_training):
        ways: dict[str, Forward] = {**variants, **_peers(model, native, inputs, options)}
        outputs = {name: partial(first_output, way, inputs) for name, way in ways.items()}
        steps = {name: partial(step, way, inputs) for name, way in ways.items()}
        with report.findings() as findings:
            true = outputs["eager"]().detach().float()
            differences = [_difference(outputs[name](), true) for name in ("normkit", "backend")]
        if is_training:
            samples = timing.interleaved(steps, _rounds(options))
            kept = {name: allocated(outputs[name], options.device).kept for name in ways}
            peak = {name: allocated(steps[name], options.device).peak for name in ways}
        else:
            differences.append(_difference(outputs["freeze"](), true))
            # The first of two calls meets the last contender's threads, which still spin.
            samples = timing.interleaved(
                steps, _rounds(options), before_each=lambda name: timing.seconds_of(steps[name])
            )
            kept, peak = {}, _inference_peaks(steps, options.device)
        norms = [site.seconds(is_training) for site in observing.observe(outputs["normkit"])]
        profiled = ("eager", "normkit", "backend") if options.device == "cpu" else ()
        targets = (
            TARGETS.get(model.name, {}) if (options.device, dtype) == ("cpu", "float32") else {}
        )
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
            "difference": max(differences),
            "targets": {
                k: v for k, v in targets.items() if (k in _TRAINING_TARGETS) == is_training
            },
        }


def _measure_in_paddle(name: str, mode: str, options: argparse.Namespace) -> ModelRow:
    from normkit._command.bench import paddle_models  # Paddle may not be installed.

    return paddle_models.measure(name, mode, _rounds(options))


def main(options: argparse.Namespace, console: Console) -> None:
    on_cpu = options.device == "cpu"
    # Without bfloat16 arithmetic, slow convolutions would hide everything.
    usual_dtypes = ["float32"] if on_cpu and not target.HAS_BFLOAT16 else ["float32", "bfloat16"]
    for engine in serving.ENGINES:
        if on_cpu and _wants(engine, options) and not contenders.is_installed(engine):
            console.print(f"Not installed: {engine}.")
    measurements = {}
    for model in MODELS:
        for dtype, mode in itertools.product(options.dtypes or usual_dtypes, model.modes):
            name = f"{model.name} {mode} {dtype}"
            if "16" not in dtype or not on_cpu or model.has_16_bits_on_cpu:
                measurements[name] = partial(_measure, model, mode, dtype, options)
            elif matches(name, options.words):
                console.print(f"PyTorch cannot run {name} on a CPU")
    if on_cpu and contenders.is_installed("paddle"):
        for name, mode in itertools.product(PADDLE_MODELS, ("inference", "training")):
            measurements[f"paddle-{name} {mode}"] = partial(_measure_in_paddle, name, mode, options)
    rows = collect(options, console, "models", measurements)
    model_report.show(rows, console, options.targets)
    if options.plot:
        from normkit._command.bench.plot import save_model_plot

        save_model_plot(rows, machine(options.device), options.plot)
