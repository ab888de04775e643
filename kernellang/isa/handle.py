"""What an instruction returns."""

from __future__ import annotations

from kernellang.tracing.builder import fail


class NkiInstruction:
    """As in NKI. Dependencies only limit reordering, and kernellang keeps program order, so they change nothing."""

    def depends_on(self, *producers: NkiInstruction) -> NkiInstruction:
        for producer in producers:
            if not isinstance(producer, NkiInstruction):
                message = f"depends_on takes instructions, not {type(producer).__name__}"
                fail("illegal-operand", message, "pass what a nisa call returned")
        return self


ISSUED = NkiInstruction()
