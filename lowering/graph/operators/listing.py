"""The tables of docs/operators.md. `python -m lowering.graph.operators.listing docs/operators.md` rewrites them."""

from __future__ import annotations

import itertools
import sys
from pathlib import Path

import onnx

from lowering.graph import schemas
from lowering.graph.operators import RULES, TOPICS

_HEADING = "## The operators\n"


def _tables() -> str:
    lines = ["| Topic | Operators with a rule |", "|---|---|"]
    for module in TOPICS:
        names = sorted(name for name, rule in RULES.items() if module.__name__.endswith(f".{rule.topic}"))
        lines.append(f"| {module.__doc__} | {', '.join(names)} |")
    lines += ["", "| Operator | Note |", "|---|---|"]
    noted = sorted((rule.note, name) for name, rule in RULES.items() if rule.note)
    groups = itertools.groupby(noted, key=lambda pair: pair[0])
    lines += sorted(f"| {', '.join(name for _, name in group)} | {note} |" for note, group in groups)
    known = onnx.defs.get_all_schemas_with_history()
    others = {each.name for each in known if not each.domain and each.since_version <= schemas.NEWEST_OPSET} - {*RULES}
    defined = {name: onnx.defs.get_schema(name, schemas.NEWEST_OPSET) for name in sorted(others)}
    expanded = [name for name, each in defined.items() if schemas.has_body(each) and not schemas.is_random(each)]
    lines += ["", f"Expanded into ONNX's own definition: {', '.join(expanded)}."]
    lines += ["", f"Refused: {', '.join(name for name in defined if name not in expanded)}."]
    return "\n".join(lines)


def refreshed(page: str) -> str:
    """The page with its last section made anew."""
    return f"{page.partition(_HEADING)[0]}{_HEADING}\n{_tables()}\n"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text()))
