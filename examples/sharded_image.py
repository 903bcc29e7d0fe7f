"""Train on an image that is cut into strips, one for each rank.

torchrun --standalone --nproc-per-node 2 examples/sharded_image.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import normkit.torch as nk


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    # Every rank makes the whole image here, only to compare with the unsharded result.
    image, target = torch.randn(2, 1, 32, 101, 64)
    strip, own_target = (
        t.tensor_split(dist.get_world_size(), 2)[dist.get_rank()] for t in (image, target)
    )

    norm = nk.GroupNorm(8, 32, activation="silu")
    y = norm(strip, process_group=dist.group.WORLD)
    ((y - own_target).square().sum() / target.numel()).backward()
    for parameter in norm.parameters():  # Each rank has its own strip's share.
        dist.all_reduce(parameter.grad)

    whole = torch.nn.GroupNorm(8, 32)
    F.mse_loss(F.silu(whole(image)), target).backward()
    torch.testing.assert_close(norm.weight.grad, whole.weight.grad)
    print(f"rank {dist.get_rank()}: {strip.shape[2]} of {image.shape[2]} rows, the same gradients")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
