import pytest
import torch

from normkit.torch._graph import layout_costs, report


@pytest.fixture(autouse=True)
def findings():
    """What the back end has fused and left. Each test compiles afresh."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with report.findings() as found:
        yield found


@pytest.fixture
def any_region_pays(monkeypatch):
    """Small tensors are not worth making channels-last, and on some processors nothing is."""
    monkeypatch.setattr(layout_costs, "pays", lambda gain: True)
    monkeypatch.setattr(layout_costs, "rates_for", lambda node: layout_costs.Rates(0, 0))


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield
