"""Train one small network on scikit-learn's digits with Paddle's layers, then with normkit's."""

from collections.abc import Callable
from types import ModuleType

import numpy as np
import paddle
from paddle import nn
from sklearn.datasets import load_digits

import normkit.paddle as nk

EPOCHS, BATCH, TRAINING_IMAGES, MAX_NORM = 5, 100, 1500, 1.5


def network(library: ModuleType) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2D(1, 16, 3, padding=1), library.GroupNorm(4, 16), nn.Silu()),
        library.utils.weight_norm(nn.Conv2D(16, 32, 3, stride=2, padding=1)),
        *(nn.Silu(), library.LocalResponseNorm(5, alpha=0.1), nn.Flatten(), nn.Linear(512, 10)),
    )


def train(model: nn.Sequential, renorm: Callable[..., paddle.Tensor]) -> tuple[list[float], float]:
    """Each epoch's mean loss, and the accuracy on the images held out."""
    digits = load_digits()
    images = paddle.to_tensor(digits.images[:, None] / 16, "float32")
    labels = paddle.to_tensor(digits.target, "int64")
    optimizer = paddle.optimizer.Momentum(0.02, parameters=model.parameters())
    losses = []
    for start in list(range(0, TRAINING_IMAGES, BATCH)) * EPOCHS:
        batch = slice(start, start + BATCH)
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        classifier = model[-1].weight
        classifier.set_value(renorm(classifier.detach(), 2.0, 1, MAX_NORM))
        losses.append(loss.item())
    correct = model(images[TRAINING_IMAGES:]).argmax(1) == labels[TRAINING_IMAGES:]
    return np.reshape(losses, (EPOCHS, -1)).mean(1).tolist(), float(correct.numpy().mean())


def main() -> None:
    paddle.seed(0)
    native, ours = network(nn), network(nk)
    ours.set_state_dict(native.state_dict())
    stock_losses, stock_accuracy = train(native, paddle.renorm)
    our_losses, our_accuracy = train(ours, nk.functional.renorm)
    print("epoch    Paddle  normkit")
    for epoch, (old, new) in enumerate(zip(stock_losses, our_losses, strict=True), 1):
        print(f"{epoch:<8}{old:8.5f} {new:8.5f}")
    print(f"accuracy{stock_accuracy:8.3f} {our_accuracy:8.3f}")
    np.testing.assert_allclose(our_losses, stock_losses, rtol=1e-3)


if __name__ == "__main__":
    main()
