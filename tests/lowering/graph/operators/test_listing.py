from pathlib import Path

from lowering.graph.operators import RULES
from lowering.graph.operators.listing import refreshed


def test_the_manuals_table_is_current_and_names_every_rule():
    page = (Path(__file__).parents[4] / "docs" / "operators.md").read_text()
    assert page == refreshed(page)
    assert [name for name in RULES if f" {name}," not in page and f" {name} |" not in page] == []
