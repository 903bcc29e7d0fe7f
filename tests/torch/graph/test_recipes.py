"""Each recipe in docs/recipes.md reaches the kernels, and gives what it gives uncompiled."""

import re

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

pytestmark = pytest.mark.slow


@pytest.fixture
def recipes(request):
    page = (request.config.rootpath / "docs/recipes.md").read_text()
    torch.compiler.reset()
    return dict(re.findall(r"^## (.*?)\n.*?```python\n(.*?)```", page, re.DOTALL | re.MULTILINE))


def run(code):
    names = {}
    exec(code, names)
    return names


def test_generate_runs_every_norm_of_every_token(recipes, launches):
    counters.clear()
    names = run(recipes["Generating text"])
    new_tokens = names["after"].shape[1] - names["prompt"].shape[1]
    assert new_tokens == 8 and len(launches) >= 3 * new_tokens
    assert counters["stats"]["unique_graphs"] == 3


def test_a_pipeline_runs_every_group_norm(recipes, launches):
    pipeline = run(recipes["A diffusers pipeline"])["pipeline"]

    def count(model):
        return sum(isinstance(module, torch.nn.GroupNorm) for module in model.modules())

    assert len(launches) >= 2 * count(pipeline.unet) + count(pipeline.vqvae.decoder)


@pytest.mark.parametrize(("title", "norms"), [("`Trainer`", 3), ("Accelerate", 1)])
def test_training_gives_the_weights_that_it_gives_uncompiled(title, norms, recipes, launches):
    true = run(recipes[title].replace('model.compile(backend="normkit")', ""))["model"]
    assert not launches
    found = run(recipes[title])["model"]
    steps, passes = 3, 2
    assert len(launches) >= steps * passes * norms
    assert_close(found.state_dict(), true.state_dict())
