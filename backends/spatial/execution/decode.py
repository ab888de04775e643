"""From a step's expressions to the operations that carry them out."""

from __future__ import annotations

from backends.spatial import instructions as isa
from backends.spatial.chip import Chip
from backends.spatial.execution import alu, l1_moves, l2_moves, matrix, ports, vector
from backends.spatial.execution.tree import Operation


def _unit(producer: isa.Producer, chip: Chip) -> ports.Unit:
    match producer:
        case isa.Alu():
            return alu.alu_unit(producer, chip)
        case isa.Immediate():
            return alu.immediate_unit(producer)
        case isa.Mau():
            plane = producer.plane
            return matrix.product_unit(producer, plane, chip) if plane else vector.vector_unit(producer, chip)
        case isa.MatrixRead():
            return matrix.read_unit(producer)
        case isa.L1Down():
            return l1_moves.down_unit(producer, chip)


def _operation(expression: isa.Expression, chip: Chip, forwards: bool) -> Operation:
    match expression:
        case isa.MatrixWrite():
            return matrix.write_operation(expression, chip)
        case isa.L1Up():
            return l1_moves.up_operation(expression, chip, forwards)
        case isa.L2Down():
            return l2_moves.down_operation(expression, chip)
        case isa.L2Up():
            return l2_moves.up_operation(expression, chip)
        case isa.L2Across():
            return l2_moves.across_operation(expression, chip)
        case isa.StageAddresses():
            return l2_moves.stage_operation(expression, chip)
        case isa.WriteAddresses():
            return l2_moves.write_addresses
    return ports.delivering(_unit(expression, chip), expression, chip, forwards)


class StepDecoder:
    """Decodes each distinct expression once."""

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._operations: dict[tuple[isa.Expression, bool], Operation] = {}

    def decode(self, step: isa.Step) -> list[Operation]:
        operations = []
        # l2bmdarw commits last, after the l2bmdars that may feed it.
        for expression in sorted(step.expressions, key=lambda each: isinstance(each, isa.WriteAddresses)):
            key = (expression, step.forwards)
            operation = self._operations.get(key)
            if operation is None:
                operation = self._operations[key] = _operation(expression, self._chip, step.forwards)
            operations.append(operation)
        return operations
