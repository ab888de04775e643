"""Brings version 1 of the sections `model` and `model-stages` to version 2.

Version 1 has some records only as printed text. A node's name may hold any character, so that text is read by
matching the names that the stored placement lists, never by its punctuation.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from kernellang.ir.program import MAX_INSTRUCTIONS

Table = dict[str, Any]

_KERNEL = re.compile(r"\n\n\w+ for ")
_NODE = re.compile(r"^ +\d+ \|  (?=# )", re.MULTILINE)


class _Labels:
    """Finds the longest of some texts at a position in another, and gives what that text stands for."""

    def __init__(self, meanings: Mapping[str, Any]) -> None:
        self._meanings, self._lengths = meanings, sorted(set(map(len, meanings)), reverse=True)

    def at(self, text: str, start: int = 0) -> tuple[Any, int] | None:
        """With the position after it."""
        found = (label for length in self._lengths if (label := text[start : start + length]) in self._meanings)
        return next(((self._meanings[label], start + len(label)) for label in found), None)


def _nodes(about: Table) -> list[tuple[str, str]]:
    """With their operators. The planner adds the last itself, to copy an input or a constant to an output."""
    return [*((record["node"], record["op"]) for record in about["placement"]), ("output", "Identity")]


def upgraded_model(about: Table) -> Table:
    """A requirement's message was `node NAME (OPERATOR): reason`."""
    labels, requirements = _Labels({f"node {node} ({op}): ": (node, op) for node, op in _nodes(about)}), []
    for number, message in about["requirements"]:
        (node, op), end = labels.at(message) or (("", ""), 0)
        requirements.append({"number": number, "node": node, "op": op, "reason": message[end:]})
    return about | {"requirements": requirements}


def upgraded_stages(stages: Table, about: Table) -> Table:
    """The stage `graph` was a summary, and a paragraph for each launch: `matmul for a (MatMul), b (Relu)`."""
    text, labels = stages["graph"], _Labels({f"{node} ({op})": node for node, op in _nodes(about)})
    starts, launches, end = [], [], 0
    for heading in _KERNEL.finditer(text):
        if heading.start() >= end and (found := labels.at(text, heading.end())):  # else it is part of a name
            starts.append(heading.start())
            launches.append(nodes := list[str]())
            while found:
                node, end = found
                nodes.append(node)
                found = labels.at(text, end + len(", ")) if text.startswith(", ", end) else None
    summary, *paragraphs = (text[start:stop] for start, stop in zip([0, *starts], [*starts, None], strict=True))
    return {
        "onnx": stages["onnx"],
        "nodes": dict(_node_texts(stages["onnx"], _Labels({f"# {node}\n": node for node, _ in _nodes(about)}))),
        "summary": summary,
        "launches": [
            {"nodes": nodes, "text": paragraph.removeprefix("\n\n")}
            for nodes, paragraph in zip(launches, paragraphs, strict=True)
        ],
    }


def _node_texts(graph: str, names: _Labels) -> Iterator[tuple[str, str]]:
    """Each node is printed after its number, and all its lines at one indentation. Those of subgraphs lie deeper."""
    if first := _NODE.search(graph):
        width, body = len(first[0]), graph[first.start() :].rpartition("\n    return")[0]
        for part in re.split(rf"(?m)^[ \d]{{{width - len(' |  ')}}} \|  (?=# )", body):
            text = part.replace("\n" + " " * width, "\n").removesuffix("\n")
            if found := names.at(text):
                yield found[0], text


def ir(plain: Table, version: int) -> Table:
    """Version 1 has no functions, so nothing in it is inlined."""
    return {**plain, "functions": [], "max_instructions": MAX_INSTRUCTIONS} if version == 1 else plain
