"""Buffer reuse: an updated tensor takes its old buffer, and an output that of the donated input which it replaces.

    c2 = dynamic_update(c, row)             dynamic_update(c, row)           c is donated, and not read again
    p2 = elementwise(p, g)          ->      elementwise(p, g, out=p)         p is donated, and last read here

Where the old contents are still needed, a copy is made instead.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from lowering.graph.launches import Launch, copy_launch
from lowering.graph.values import Tensor, Value


def plan_in_place(
    launches: Sequence[Launch], outputs: Collection[Tensor], donated: Mapping[Tensor, Tensor]
) -> tuple[list[Launch], dict[Tensor, Tensor]]:
    """`donated` maps an output to its input. Gives the launches with their copies, and whose buffer an edge takes."""
    last = {value.tensor: place for place, launch in enumerate(launches) for value in launch.reads()}
    reusable = {tensor for launch in launches for tensor in launch.results() if tensor not in outputs}
    reusable.update(donated.values())
    given = set(donated.values())
    owners: dict[Tensor, Tensor] = {}
    holds = {tensor: tensor for tensor in given}  # what each donated buffer has in it now
    planned, late = [], []
    for place, launch in enumerate(launches):
        for name, result in launch.updates.items():
            old = launch.arguments[name]
            owner = owners.get(old.tensor, old.tensor)
            alone = sum(value.tensor is old.tensor for value in launch.reads()) == 1
            # An output has a buffer to itself, unless it is the one that this input was donated for.
            claimed = owner in given and result in outputs and donated.get(result) is not owner
            if old.tensor in reusable and old.is_whole and last[old.tensor] == place and alone and not claimed:
                owners[result] = owner
                holds[owner] = result
            else:
                planned.append(copy_launch(launch.nodes[0], result.whole().reshape(old.shape), old))
            launch.arguments[name] = result.whole().reshape(old.shape)
        planned.append(launch)
        for result in launch.results():
            if result not in donated or owners.get(result) is donated[result]:
                continue
            owner = donated[result]
            old_place = last.get(holds[owner], -1)
            if not launch.updates and (old_place < place or (old_place == place and _in_step(launch, holds[owner]))):
                owners[result] = owner
            else:
                late.append(copy_launch(launch.nodes[0], owner.whole(), result.whole().reshape(owner.shape)))
    return [*planned, *late], owners


def _in_step(launch: Launch, old: Tensor) -> bool:
    """Whether each element of `old` is read only to make the element of the result that takes its place."""
    out = launch.outs[0]
    same = Value(old, out.shape, out.strides, out.offset).restrided(out.shape, out.strides)
    return all(
        name in ("inputs", "extras") and value.restrided(value.shape, value.strides) == same
        for name, value in launch.named_reads()
        if value.tensor is old
    )
