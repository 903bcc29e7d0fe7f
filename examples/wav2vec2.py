"""Ask whether normkit is worth it for pretrained wav2vec 2.0, and patch it. Needs transformers."""

import torch
from transformers import Wav2Vec2ForCTC

import normkit.torch as nk


def main() -> None:
    model = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval()
    audio = torch.randn(1, 160_000)  # ten seconds of noise
    nk.explain(model, audio)
    with torch.no_grad():
        before = model(audio).logits
        after = nk.patch(model)(audio).logits
    difference = (after - before).abs().max() / before.abs().max()
    print(f"Logits differ by {difference:.1e} of their largest value.")
    assert difference < 1e-3


if __name__ == "__main__":
    main()
