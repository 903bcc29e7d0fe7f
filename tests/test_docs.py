"""The examples in the README and the docs run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.name != "recipes.md"  # torch/graph/test_recipes.py runs those, which take longer.
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", PAGES)
def test_examples_run_and_their_assertions_hold(page):
    code = "\n".join(PAGES[page])
    assert "assert" in code
    exec(compile(code, page, "exec"), {})
