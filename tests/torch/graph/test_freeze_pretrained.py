"""Frozen pretrained models predict what they do in eager mode. The weights are downloaded."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from graphs import compiled, fused
from torch.testing import assert_close

pytestmark = pytest.mark.huge


@pytest.fixture
def photographs():
    """Two photographs that scikit-learn ships, and their mirror images."""
    images = pytest.importorskip("sklearn.datasets").load_sample_images().images
    x = torch.stack([torch.tensor(image).permute(2, 0, 1) / 255 for image in images])
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((torch.cat([x, x.flip(-1)]) - mean) / deviation).contiguous()


def eager_and_frozen(model, x):
    with torch.inference_mode():
        return model(x), compiled(model, freeze=True)(x)


def test_resnet_50_names_the_same_classes(photographs, findings):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    true, ours = eager_and_frozen(model, F.interpolate(photographs, (224, 224), mode="area"))
    assert sum(name.startswith("frozen conv2d + batch_norm") for name in fused(findings)) == 53
    assert torch.equal(ours.logits.topk(5).indices, true.logits.topk(5).indices)
    assert_close(ours.logits, true.logits, rtol=0, atol=1e-4)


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


def test_detr_finds_the_same_objects(photographs, findings):
    true, ours = eager_and_frozen(load_detr(), photographs[:2])
    assert true.logits.softmax(-1)[..., :-1].max() > 0.5  # It does find something.
    assert sum(name.startswith("frozen conv2d + mul + add") for name in fused(findings)) == 53
    assert torch.equal(ours.logits.argmax(-1), true.logits.argmax(-1))
    assert_close(ours.logits.softmax(-1), true.logits.softmax(-1), rtol=0, atol=1e-3)
    assert_close(ours.pred_boxes, true.pred_boxes, rtol=0, atol=1e-3)
