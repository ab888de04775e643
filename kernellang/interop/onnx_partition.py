"""Runs a model in pieces: on a target whatever the graph compiler takes, and the rest in ONNX Runtime.

The pieces are found as the run goes, since a shape or an integer's size may be known only then.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from kernellang.compilation.compile import compile
from kernellang.compilation.compiled import Compiled
from kernellang.errors import KernelError, first_line
from kernellang.interop.onnx_pieces import OnnxPiece, PieceNode, Pieces, value_obstacle
from kernellang.interop.providers import CPU
from kernellang.interop.recent import RecentCache
from kernellang.interop.run_report import Assignment, RunReport
from kernellang.targets.selection import Target

_RUNS_KEPT = 4  # each program holds a copy of its weights

Refusals = dict[PieceNode, str]


class Partitioner:
    """`host_session` opens a model in ONNX Runtime."""

    def __init__(
        self,
        pieces: Pieces,
        provider: str,
        target: Target,
        precision: str | None,
        host_session: Callable[[onnx.ModelProto], Any],
    ) -> None:
        self._pieces, self._provider, self._target, self._host_session = pieces, provider, target, host_session
        self._precision, self._made = precision, RecentCache[Any](_RUNS_KEPT)
        self._echo: Any = None

    def overrides(self, names: Sequence[str], feeds: Mapping[str, Any], run_options: Any) -> dict[str, Any]:
        """Those overridable initializers that have other values in this run.

        `RunOptions` do not tell of their LoRA adapters, so a model that only gives its weights back is run with them.
        """
        if self._echo is None:
            self._echo = self._host_session(self._pieces.echo_of(names))
        _, *seen = self._echo.run(None, {name: feeds[name] for name in names if name in feeds}, run_options)
        pairs = zip(names, seen, strict=True)
        return {name: array for name, array in pairs if name in feeds or not self._pieces.holds(name, array)}

    def run(
        self, outputs: Sequence[str], feeds: Mapping[str, Any], run_options: Any, falls_back: bool
    ) -> tuple[list[Any], RunReport]:
        """With `falls_back`, what fails on the target for this run's values moves to ONNX Runtime."""
        pieces, values, report = self._pieces, dict(feeds), RunReport(target=self._target.name, outsider=CPU)
        left = pieces.needed_for(outputs)
        refused = {node: node.obstacle for node in left if node.obstacle}
        obstacle = functools.cache(lambda name: value_obstacle(values[name]))
        self._made.begin_round()

        def takes(node: PieceNode) -> bool:
            for name in node.reads:
                if name in values and (reason := obstacle(name)):
                    refused.setdefault(node, reason)
            return node not in refused

        while left:
            if run_options is not None and run_options.terminate:
                raise InterruptedError("RunOptions.terminate was set")
            piece = pieces.next_piece(left, values, outputs, takes)
            if not piece.nodes:
                piece = pieces.next_piece(left, values, outputs, lambda node: not takes(node))
                self._on_host(piece, values)
                report.placement.extend(_left_to_host(node.proto, refused[node]) for node in piece.nodes)
            elif refusals := self._on_device(piece, values, report, falls_back):
                refused |= refusals
                continue
            done = set(piece.nodes)
            left = [node for node in left if node not in done]
        if weights := tuple(name for name in dict.fromkeys(outputs) if name not in values):
            self._on_host(OnnxPiece((), (), weights), values)
        return [np.array(values[n]) if isinstance(values[n], np.ndarray) else values[n] for n in outputs], report

    def _on_host(self, piece: OnnxPiece, values: dict[str, Any]) -> None:
        session = self._made.get(piece, lambda: self._host_session(self._pieces.as_model(piece, values)))
        results = session.run(piece.outputs, {name: values[name] for name in piece.inputs})
        values.update(zip(piece.outputs, results, strict=True))

    def _on_device(self, piece: OnnxPiece, values: dict[str, Any], report: RunReport, falls_back: bool) -> Refusals:
        """Runs the piece, or else gives the nodes that stand in the way."""
        given = {name: values[name] for name in piece.inputs}
        program = self._program(piece, given)
        if isinstance(program, dict):
            return program
        try:
            results = program(given)
        except KernelError as error:  # this run's values, such as a NaN or a sum beyond 32 bits
            if not falls_back:
                raise
            return _blamed(piece, error)
        values.update((name, np.asarray(results[name])) for name in piece.outputs)
        where = {record.node: record.where for record in program.placement}
        report.add(program, given)
        report.placement.extend(
            Assignment(node=each.name, op=each.op_type, provider=self._provider, where=where[each.name])
            for each in (node.proto for node in piece.nodes)
        )
        return {}

    def _program(self, piece: OnnxPiece, given: Mapping[str, Any]) -> Compiled | Refusals:
        def make() -> Any:
            try:
                model = self._pieces.as_model(piece, given)
                return compile(model, given, target=self._target, precision=self._precision)
            except KernelError as error:
                return _blamed(piece, error)

        key: tuple[Any, ...] = (piece, *(array.shape for array in given.values()))
        program: Compiled | Refusals = self._made.get(key, make)
        while not isinstance(program, dict) and program.plan and (fixed := program.plan.fixed):
            if all(np.array_equal(given[name], fixed[name], equal_nan=True) for name in fixed):
                break
            key = (*key, *(given[name].tobytes() for name in fixed))
            program = self._made.get(key, make)
        return program


def _left_to_host(node: Any, reason: str) -> Assignment:
    return Assignment(node=node.name, op=node.op_type, provider=CPU, where="host", reason=reason)


def _blamed(piece: OnnxPiece, error: KernelError) -> Refusals:
    """The nodes that cannot be computed, with their reasons. What a target refuses, it refuses of the whole piece."""
    finding = error.finding
    reasons = {cause.node: cause.message.partition("\n")[0] for cause in finding.causes}
    found = {node: reasons[node.proto.name] for node in piece.nodes if node.proto.name in reasons}
    return found or dict.fromkeys(piece.nodes, "; ".join(filter(None, [first_line(error), finding.help])))
