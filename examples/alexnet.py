"""Time a training step of AlexNet with PyTorch's local response norm and with normkit's."""

import statistics
import time

import torch
from torch import nn

import normkit.torch as nk

BATCH, STEPS = 32, 7


def alexnet(local_response_norm: type[nn.LocalResponseNorm]) -> nn.Module:
    """The network of Krizhevsky et al. (2012), with seeded random weights and no dropout."""
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 96, 11, 4), nn.ReLU(), local_response_norm(5, k=2), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(96, 256, 5, padding=2, groups=2), nn.ReLU()),
        *(local_response_norm(5, k=2), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(256, 384, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(384, 384, 3, padding=1, groups=2), nn.ReLU()),
        *(nn.Conv2d(384, 256, 3, padding=1, groups=2), nn.ReLU(), nn.MaxPool2d(3, 2), nn.Flatten()),
        *(nn.Linear(9216, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU()),
        nn.Linear(4096, 1000),
    )


def main() -> None:
    models = {"PyTorch": alexnet(nn.LocalResponseNorm), "normkit": alexnet(nk.LocalResponseNorm)}
    optimizers = {name: torch.optim.SGD(model.parameters(), 0.01) for name, model in models.items()}
    images, labels = torch.randn(BATCH, 3, 227, 227), torch.randint(1000, (BATCH,))
    times: dict[str, list[float]] = {name: [] for name in models}
    losses = {}
    for _ in range(STEPS):
        for name, model in models.items():
            start = time.perf_counter()
            optimizers[name].zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizers[name].step()
            times[name].append(time.perf_counter() - start)
            losses[name] = loss.item()
    medians = {name: statistics.median(samples[1:]) for name, samples in times.items()}
    for name, seconds in medians.items():
        print(f"{name}: {seconds * 1e3:.0f} ms a step, loss {losses[name]:.5f} after {STEPS} steps")
    print(f"speed-up: {medians['PyTorch'] / medians['normkit']:.2f}×")
    torch.testing.assert_close(losses["normkit"], losses["PyTorch"], rtol=1e-4, atol=0)


if __name__ == "__main__":
    main()
