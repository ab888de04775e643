"""Where each node of a model runs, from the plan's records and the target's."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from kernellang.frontends.model import PlannedModel
from kernellang.targets.device import Placement

_INSTRUCTIONS = {"LeakyRelu": "nisa.activate2"}


def place_nodes(plan: PlannedModel, of_target: Sequence[Placement]) -> list[Placement]:
    """The target files all of a kernel's operations under one of its nodes, and may divide them with a host."""
    if all(record.where == "device" and record.location != "banks" for record in of_target):
        return list(plan.placement)
    own: dict[str, list[Placement]] = {}
    for record in of_target:
        own.setdefault(record.node, []).append(record)
    on_device = {node: [each for each in records if each.where == "device"] for node, records in own.items()}
    operators = {record.node: record.op for record in plan.placement}
    for launch in plan.launches:
        records = [each for node in launch.nodes for each in own.get(node, ())]
        left = [each for each in records if each.where == "device"]
        is_divided = any(each.where == "host" and "copy" not in each.op for each in records)
        for node in (node for node in launch.nodes if node in operators and node not in own):
            on_device[node] = [each for each in left if not is_divided or _computes(each, operators[node])]
            if is_divided:  # of a bias and a residual, only the first addition is on the device
                left = [each for each in left if each not in on_device[node]]

    def placed(planned: Placement) -> Placement:
        if not (records := on_device.get(planned.node)):
            return dataclasses.replace(planned, where="host")
        return dataclasses.replace(planned, where="device", layout=records[0].layout or planned.layout)

    return list(map(placed, plan.placement))


def _computes(record: Placement, operator: str) -> bool:
    """Instructions are named as ONNX's operators are, or more fully: `nl.multiply` for `Mul`."""
    return record.op.startswith(_INSTRUCTIONS.get(operator, f"nl.{operator.lower()}"))
