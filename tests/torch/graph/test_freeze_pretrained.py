"""Frozen pretrained models predict what they do in eager mode. The weights are downloaded."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from convolved import FORWARD, needs_wide_vectors
from graphs import compiled, fused
from torch.testing import assert_close


@pytest.fixture
def photographs():
    """Two photographs that scikit-learn ships, and their mirror images."""
    images = pytest.importorskip("sklearn.datasets").load_sample_images().images
    x = torch.stack([torch.tensor(image).permute(2, 0, 1) / 255 for image in images])
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((torch.cat([x, x.flip(-1)]) - mean) / deviation).contiguous()


@pytest.fixture(params=["native", "auto"])
def convolutions(request):
    """Only "native" folds every norm. Otherwise normkit's own convolution takes some in."""
    return request.param


def eager_and_frozen(model, x, convolutions):
    with torch.inference_mode():
        return model(x), compiled(model, freeze=True, convolutions=convolutions)(x)


@pytest.mark.huge
def test_resnet_50_names_the_same_classes(photographs, convolutions, findings):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    x = F.interpolate(photographs, (224, 224), mode="area")
    true, ours = eager_and_frozen(model, x, convolutions)
    if convolutions == "native":
        assert sum(name.startswith("frozen conv2d + batch_norm") for name in fused(findings)) == 53
    assert all(name.startswith("frozen") for name in fused(findings))
    assert torch.equal(ours.logits.topk(5).indices, true.logits.topk(5).indices)
    assert_close(ours.logits, true.logits, rtol=0, atol=1e-4)


def load_resnet_18():
    """Loads timm's checkpoint into transformers' own ResNet, since timm would need torchvision."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import ResNetConfig, ResNetForImageClassification

    names = {
        r"^conv1": "resnet.embedder.embedder.convolution",
        r"^bn1": "resnet.embedder.embedder.normalization",
        r"^layer(\d)": lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers",
        r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
        r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
        r"^fc": "classifier.1",
    }
    state = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    for old, new in names.items():
        state = {re.sub(old, new, name): tensor for name, tensor in state.items()}
    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4}
    model = ResNetForImageClassification(ResNetConfig(layer_type="basic", num_labels=1000, **sizes))
    model.load_state_dict(state)
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"convolutions": "fused"}, pytest.param({"freeze": True}, marks=needs_wide_vectors)],
    ids=["fused", "frozen"],
)
def test_resnet_18_names_the_same_classes_through_the_kernel(options, photographs, launches):
    model, x = load_resnet_18(), F.interpolate(photographs, (224, 224), mode="area")
    with torch.inference_mode():
        true, ours = model(x).logits, compiled(model, **options)(x).logits
    assert true.softmax(-1).max() > 0.25  # It does recognize something, among 1,000 classes.
    layers = [program.run for program in launches if program.run.kernel.name == FORWARD]
    by_transforms = [run for run in layers if not run.constants["is_direct"]]
    assert len(by_transforms) == 13  # These are all its 3×3 filters at stride 1.
    assert len(layers) >= 18  # It has 20 convolutions, and the rule may leave narrow ones.
    assert torch.equal(ours.topk(5).indices, true.topk(5).indices)
    assert_close(ours, true, rtol=0, atol=1e-4)


def load_detr():
    """With transformers' own ResNet. The checkpoint names timm's, which would need torchvision."""
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    names = {r"model\.conv1\.": "model.embedder.embedder.convolution."}
    names[r"model\.bn1\."] = "model.embedder.embedder.normalization."
    parts = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for index in range(3):
        parts[f"conv{index + 1}"] = f"layer.{index}.convolution"
        parts[f"bn{index + 1}"] = f"layer.{index}.normalization"
    for stage, block, (old, new) in itertools.product(range(4), range(6), parts.items()):
        names[f"layer{stage + 1}.{block}.{old}"] = f"encoder.stages.{stage}.layers.{block}.{new}"
    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    model, loading = DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", config=config, key_mapping=names, output_loading_info=True
    )
    assert not loading["missing_keys"]
    return model


@pytest.mark.huge
def test_detr_finds_the_same_objects(photographs, convolutions, findings):
    true, ours = eager_and_frozen(load_detr(), photographs[:2], convolutions)
    assert true.logits.softmax(-1)[..., :-1].max() > 0.5  # It does find something.
    if convolutions == "native":
        assert sum(name.startswith("frozen conv2d + mul + add") for name in fused(findings)) == 53
    assert torch.equal(ours.logits.argmax(-1), true.logits.argmax(-1))
    assert_close(ours.logits.softmax(-1), true.logits.softmax(-1), rtol=0, atol=1e-3)
    assert_close(ours.pred_boxes, true.pred_boxes, rtol=0, atol=1e-3)
