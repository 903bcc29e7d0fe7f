"""Works out from a convolution's schedule what each of many threads would do and fetch.

python tests/helpers/convolution_shares.py     prints the figures of the layers below
"""

import itertools
import math
from types import SimpleNamespace
from typing import NamedTuple

from normkit import _cpu
from normkit._cpu.program import lay_out_tables
from normkit._cpu.steps import CONVOLVE
from normkit._devices.layer_samples import LayerSample

CORE_CACHE = 1 << 20

# These have enough work for 64 threads.
LARGE = [
    LayerSample((1, 128, 512, 512), 128, (3, 3)),
    LayerSample((1, 256, 128, 128), 256, (3, 3)),
    LayerSample((1, 512, 64, 64), 512, (3, 3)),
    LayerSample((16, 128, 32, 32), 128, (3, 3)),
    LayerSample((8, 64, 56, 56), 64, (3, 3)),
    LayerSample((3, 96, 151, 203), 160, (3, 3)),
    LayerSample((1, 32, 128, 128, 128), 32, (3, 3, 3)),
    LayerSample((1, 128, 32, 32, 32), 128, (3, 3, 3)),
    LayerSample((2, 32, 20, 160, 160), 32, (1, 3, 3)),
    LayerSample((1, 128, 24000), 128, (11,), dilation=5),
    LayerSample((1, 32, 200000), 32, (3,)),
]
# These have few tiles and many weights.
WIDE = [
    LayerSample((8, 256, 14, 14), 256, (3, 3)),
    LayerSample((8, 512, 7, 7), 512, (3, 3)),
    LayerSample((2, 1280, 16, 16), 1280, (3, 3)),
    LayerSample((1, 320, 8, 8, 8), 320, (3, 3, 3)),
    LayerSample((1, 768, 600), 768, (7,), dilation=3),
]


class Shares(NamedTuple):
    fill: float  # The threads' mean count of products, over the largest.
    most_bytes: int  # No thread fetches more into its core's cache.
    products_per_byte: float  # This is the least of any thread that has work.
    weights_share: float  # No thread reads a larger share of the transformed weights.


def estimate_for(sample, keeps_filters=True):
    return _cpu.estimate_convolution(sample.lower(), keeps_filters)


def run_for(sample, threads):
    (run,) = _cpu.schedule_convolution(sample.lower(), estimate_for(sample).tiling, threads)
    return run


def gradient_run_for(sample, threads, tiling):
    problem = sample._replace(trains=True).lower_training().weight_gradient
    (run,) = _cpu.schedule_weight_gradient(problem, tiling, threads)
    return run


def private_bytes(sample):
    return lay_out_tables(run_for(sample, threads=1)).private_bytes


def _parts(count, parts):
    return [range(i * count // parts, (i + 1) * count // parts) for i in range(parts)]


def shares_of(sample, threads):
    run = run_for(sample, threads)
    job = SimpleNamespace(**run.settings)
    points = job.inputs_down * job.inputs_across
    per_band = points * job.taps * job.channels * job.band_width
    tasks = list(
        itertools.product(
            _parts(job.bands, job.band_parts),
            _parts(job.out_depth, job.plane_parts),
            _parts(-(-job.tiles // 2), job.tile_parts),
        )
    )
    assert [len(tasks)] == [launch.tasks for launch in run.launches if launch.steps == CONVOLVE]
    products, fetched, bands_read = [], [], []
    for share in _parts(len(tasks), min(threads, len(tasks))):
        own = [tasks[index] for index in share]
        bands_read.append(len({band for bands, _, _ in own for band in bands}))
        is_cached = 4 * bands_read[-1] * per_band <= CORE_CACHE // 2
        products.append(0)
        values = bands_read[-1] * per_band if is_cached else 0
        for bands, planes, pairs in own:
            tiles = 2 * len(pairs)
            products[-1] += tiles * len(planes) * len(bands) * per_band
            inputs = (len(planes) + job.extra_planes) * job.inputs_down * job.channels
            outputs = len(planes) * job.tile_height * len(bands) * job.band_width
            values += tiles * job.tile_width * (inputs + outputs)
            blocks = math.ceil(tiles / job.block_tiles) * math.ceil(len(planes) / job.block_planes)
            values += 0 if is_cached else blocks * len(bands) * per_band
        fetched.append(4 * values)
    return Shares(
        fill=sum(products) / threads / max(products),
        most_bytes=max(fetched),
        products_per_byte=min(p / b for p, b in zip(products, fetched, strict=True)),
        weights_share=max(bands_read) / job.bands,
    )


if __name__ == "__main__":
    for sample in LARGE + WIDE:
        print(sample.shape, sample.filter_shape, f"{private_bytes(sample) / 2**20:.1f} MiB")
        for threads in 2, 8, 64:
            print("   ", threads, *(f"{x:.3g}" for x in shares_of(sample, threads)))
