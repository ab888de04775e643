"""NKI's releases, and which of them take a kernel as it is written."""

from kernellang.releases.spelling import RELEASES, Spelling

__all__ = ["RELEASES", "Spelling"]
