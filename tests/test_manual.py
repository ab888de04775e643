import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readmes_kernel_runs():
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1], names)
    np.testing.assert_allclose([names["y"], names["slopes"]], [1 / names["x"], -1 / names["x"] ** 2], rtol=1e-6)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_page_is_listed_and_its_links_lead_somewhere(page):
    assert page == PAGES[0] or f"docs/{page.name}" in PAGES[0].read_text()
    for link in re.findall(r"\]\(([\w./-]+\.md)", page.read_text()):
        assert (page.parent / link).exists(), link
