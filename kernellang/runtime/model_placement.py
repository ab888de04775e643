"""Where each node of a model runs, from the plan's records and the target's."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from kernellang.frontends.model import PlannedModel
from kernellang.runtime.device import Placement


def place_nodes(plan: PlannedModel, of_target: Sequence[Placement]) -> list[Placement]:
    """The target files all of a kernel's operations under one of its nodes, and may divide them with a host."""
    if all(record.where == "device" and record.location != "banks" for record in of_target):
        return list(plan.placement)
    own: dict[str, list[Placement]] = {}
    for record in of_target:
        own.setdefault(record.node, []).append(record)
    shared = {
        node: [each for name in launch.nodes for each in own.get(name, ())]
        for launch in plan.launches
        for node in launch.nodes
    }

    def placed(planned: Placement) -> Placement:
        records = own.get(planned.node) or shared.get(planned.node, [])
        on_device = [each for each in records if each.where == "device"]
        if planned.node not in own and any(each.where == "host" and "copy" not in each.op for each in records):
            on_device = [each for each in on_device if each.op.partition(".")[2].startswith(planned.op.lower())]
        if not on_device:
            return dataclasses.replace(planned, where="host")
        return dataclasses.replace(planned, where="device", layout=on_device[0].layout or planned.layout)

    return list(map(placed, plan.placement))
