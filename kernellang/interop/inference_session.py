"""`kl.InferenceSession`: ONNX Runtime's session, with providers for the PIM and the spatial chip."""

from __future__ import annotations

import collections
import logging
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kernellang.callsite import refuse, user_facing
from kernellang.errors import KernelError, first_line
from kernellang.interop.providers import CPU, FAMILIES, machine_of, with_options
from kernellang.interop.run_report import Assignment, RunReport
from kernellang.runtime.profile import Profile

if TYPE_CHECKING:
    from kernellang.interop.onnx_partition import Partitioner

_ERRORS_ONLY = 3  # of ONNX Runtime's log_severity_level
_log = logging.getLogger("kernellang")


class InferenceSession:
    """The first of our providers takes the nodes that the graph compiler can build, and ONNX Runtime runs the rest.

    A provider's options are `target`, `precision` and the keys of its machine. `report` tells of the latest
    run: where each node went and why, and the modelled cost.
    """

    @user_facing
    def __init__(
        self,
        model: Any,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        import onnx

        if isinstance(model, onnx.ModelProto):
            model = model.SerializeToString()
        self._source = bytes(model) if isinstance(model, bytearray | memoryview) else model
        if not isinstance(self._source, str | os.PathLike | bytes):
            refuse("bad-argument", f"a {type(model).__name__} is no ONNX model", "give a path, bytes or a ModelProto")
        self._options = sess_options
        self.set_providers(providers, provider_options)

    @user_facing
    def set_providers(
        self,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        import onnxruntime

        from kernellang.interop.onnx_partition import Partitioner
        from kernellang.interop.onnx_pieces import Pieces

        chosen = with_options(providers, provider_options)
        first = next(name for name in chosen if name in FAMILIES or name == CPU)
        ours = {first: chosen[first]} if first in FAMILIES else {}
        target, precision = machine_of(first, chosen[first]) if ours else (None, None)
        theirs = [pair for pair in chosen.items() if pair[0] not in FAMILIES]
        try:
            self._whole = onnxruntime.InferenceSession(self._source, self._options, providers=theirs)
        except Exception:
            _explain_bad_file(self._source)
            raise
        self._ours, self._target_name, self._told = ours, target.name if target else CPU, set[str]()
        self._partitioner: Partitioner | None = None
        self._obstacle = f"{CPU} comes first among the providers"
        self.report = RunReport(target=self._target_name, outsider=CPU)
        if unused := [name for name in chosen if name in FAMILIES and name not in ours]:
            self._tell(f"{first} comes first, so {' and '.join(unused)} will get no nodes")
        if target:
            try:
                pieces = Pieces(self._source)
                if self._options is not None:
                    pieces.reread_weights(self._open_piece)
                self._partitioner = Partitioner(pieces, first, target, precision, self._open_piece)
            except Exception as problem:  # ONNX Runtime has more formats than ONNX, such as .ort
                self._obstacle = f"it cannot be read as ONNX: {_reason(problem)}"

    def _open_piece(self, model: Any) -> Any:
        import onnxruntime

        options = self._options or onnxruntime.SessionOptions()
        path, options.optimized_model_filepath = options.optimized_model_filepath, ""  # that file is the whole model's
        try:
            return onnxruntime.InferenceSession(model.SerializeToString(), options, self._whole.get_providers())
        finally:
            options.optimized_model_filepath = path

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        """The outputs in a list; all of them if `output_names` is None. ONNX Runtime raises for a bad input."""
        reason, names = self._obstacle, [each.name for each in self.get_outputs()]
        if self._partitioner:
            try:
                if unknown := set(output_names or ()) - {*names}:
                    raise ValueError(f"the model has no output {min(unknown)}")
                results, report = self._partitioner.run(output_names or names, self._checked(input_feed))
            except Exception as problem:  # either ONNX Runtime raises its own error below, or the reason is told
                reason = f"it cannot run in pieces: {_reason(problem)}"
            else:
                self._record(report)
                return results
        results = self._whole.run(output_names, input_feed, run_options)
        whole = Assignment(node="the whole model", op="all", provider=CPU, where="host", reason=reason)
        self._record(RunReport(target=self._target_name, outsider=CPU, placement=[whole]))
        return results

    def _checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Pieces take any shape, so the inputs are held to the model's own declarations here."""
        import onnx

        declared = {each.name: each for each in (*self.get_inputs(), *self.get_overridable_initializers())}
        given: dict[str, Any] = {each.name: None for each in self.get_inputs() if each.type.startswith("optional")}
        given.update(feeds)
        for name in {each.name for each in self.get_inputs()} | given.keys():
            kind, shape, value = declared[name].type, declared[name].shape, given[name]
            if kind.startswith("tensor"):
                dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind[7:-1].upper()))
                if not isinstance(value, np.ndarray):
                    value = given[name] = np.asarray(value, dtype) if isinstance(value, list) else value.numpy()
                sizes = zip(shape, value.shape, strict=bool(shape))
                fits = all(size == found for size, found in sizes if isinstance(size, int))
                if not fits or (value.dtype != dtype and (dtype.kind, value.dtype.kind) != ("O", "U")):
                    raise ValueError(f"input {name} is {value.dtype}{list(value.shape)}, and not {kind}{shape}")
        return given

    def _record(self, report: RunReport) -> None:
        self.report = report
        left = collections.Counter((each.op, each.reason) for each in report.placement if each.provider == CPU)
        if left and self._ours:
            parts = (f"{op}{f' x {count}' * (count > 1)} ({reason})" for (op, reason), count in left.items())
            self._tell(f"these nodes ran in ONNX Runtime, not on {self._target_name}: {'; '.join(parts)}")

    def _tell(self, message: str) -> None:
        if message not in self._told and getattr(self._options, "log_severity_level", 0) < _ERRORS_ONLY:
            self._told.add(message)
            _log.warning("kernellang: %s", message)

    @property
    def placement(self) -> list[Assignment]:
        """A record for each node of the latest run."""
        return self.report.placement

    def profile(self) -> Profile:
        """The modelled cost of the latest run, without the nodes that ONNX Runtime ran."""
        return self.report.profile()

    def get_providers(self) -> list[str]:
        return [*self._ours, *self._whole.get_providers()]

    def get_provider_options(self) -> dict[str, Any]:
        return {**self._ours, **self._whole.get_provider_options()}

    def get_inputs(self) -> Any:
        return self._whole.get_inputs()

    def get_outputs(self) -> Any:
        return self._whole.get_outputs()

    def get_overridable_initializers(self) -> Any:
        return self._whole.get_overridable_initializers()

    def get_modelmeta(self) -> Any:
        return self._whole.get_modelmeta()

    def get_session_options(self) -> Any:
        return self._whole.get_session_options()


def _reason(problem: Exception) -> str:
    kind = "" if isinstance(problem, KernelError) else f"{type(problem).__name__}: "
    return kind + first_line(problem)


def _explain_bad_file(source: Any) -> None:
    """Raises where our reader can name the fault, such as a Git LFS pointer or missing external data."""
    from kernellang.frontends.onnx_file import read_onnx

    try:
        read_onnx(source)
    except KernelError as error:
        if error.code == "bad-file":
            raise
