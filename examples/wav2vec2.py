"""Swap normkit into pretrained wav2vec 2.0, and compare results and time. Needs transformers."""

import statistics
import time

import torch
from torch.nn.utils import parametrize
from transformers import Wav2Vec2ForCTC

import normkit.torch as nk

NAME = "facebook/wav2vec2-base-960h"


def load() -> Wav2Vec2ForCTC:
    torch.manual_seed(0)
    return Wav2Vec2ForCTC.from_pretrained(NAME).eval()


def swap_in_normkit(model: Wav2Vec2ForCTC) -> None:
    checkpoint = {key: value.clone() for key, value in model.state_dict().items()}
    first = model.wav2vec2.feature_extractor.conv_layers[0]
    first.layer_norm = nk.GroupNorm(first.layer_norm.num_groups, first.layer_norm.num_channels)
    convolution = model.wav2vec2.encoder.pos_conv_embed.conv
    parametrize.remove_parametrizations(convolution, "weight")
    nk.parametrizations.weight_norm(convolution, dim=2)
    model.load_state_dict(checkpoint)


def logits_and_gradients(model: Wav2Vec2ForCTC, audio: torch.Tensor) -> list[torch.Tensor]:
    logits = model(audio).logits
    logits.logsumexp(-1).mean().backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return [logits.detach(), torch.cat(gradients)]


def operator_times(model: Wav2Vec2ForCTC, audio: torch.Tensor) -> dict[str, float]:
    """Milliseconds for forward plus backward, on the tensors that the model gives each."""
    first = model.wav2vec2.feature_extractor.conv_layers[0]
    features = first.conv(audio[:, None]).detach().requires_grad_()
    convolution = model.wav2vec2.encoder.pos_conv_embed.conv
    operators = {
        "group norm": lambda: first.layer_norm(features),
        "weight norm": lambda: convolution.weight,
    }
    times = {}
    for name, operator in operators.items():
        upstream, samples = torch.randn_like(operator()), []
        for _ in range(21):
            features.grad = None
            model.zero_grad()
            start = time.perf_counter()
            operator().backward(upstream)
            samples.append(time.perf_counter() - start)
        times[name] = statistics.median(samples) * 1e3
    return times


def main() -> None:
    stock, swapped = load(), load()
    swap_in_normkit(swapped)
    audio = torch.randn(1, 160_000)  # ten seconds of noise
    before, after = (logits_and_gradients(model, audio) for model in (stock, swapped))
    for name, old, new in zip(("logits", "gradients"), before, after, strict=True):
        difference = (new - old).abs().max() / old.abs().max()
        print(f"{name} differ by {difference:.1e} of their largest value")
        assert difference < 1e-3
    old_times, new_times = (operator_times(model, audio) for model in (stock, swapped))
    for name, old_time in old_times.items():
        print(f"{name}: {old_time:.1f} ms with PyTorch, {new_times[name]:.1f} ms with normkit")


if __name__ == "__main__":
    main()
