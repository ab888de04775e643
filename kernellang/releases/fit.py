"""What `kl.nki_releases` returns."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from kernellang.errors import Finding, short_path


@dataclass(frozen=True, repr=False)
class ReleaseFit:
    """`findings` has each release's errors, and the warnings about its parser. Printed, it lists them by release."""

    findings: dict[str, list[Finding]]

    @property
    def taking(self) -> list[str]:
        """The releases that find no error, oldest first."""
        return [release for release, found in self.findings.items() if all(each.severity != "error" for each in found)]

    def __repr__(self) -> str:
        lines = []
        for reasons, alike in itertools.groupby(self.findings, self._reasons):
            first, *others = alike
            verdict = "refused" if first not in self.taking else "taken, except by the parser" if reasons else "taken"
            lines += [f"NKI {first}{f' to {others[-1]}' if others else ''}: {verdict}", *reasons]
        return "\n".join(lines)

    def _reasons(self, release: str) -> list[str]:
        lines = []
        for each in self.findings[release]:
            reason = each.message.replace(f"the parser of NKI {release}", "its parser").replace(
                f"NKI {release} r", "it r"
            )
            lines.append(f"  {short_path(each.file or '')}:{each.line}: {reason}; {each.help}")
        return list(dict.fromkeys(lines))
