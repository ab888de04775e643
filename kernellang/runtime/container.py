"""The one-file binary: named sections, each with a version, under one checksum. docs/binaries.md gives the layout."""

from __future__ import annotations

import hashlib
import json
import os
import struct
import zlib
from collections.abc import Mapping
from typing import NoReturn

from kernellang.errors import Finding, KernelError
from kernellang.runtime.device import Section
from kernellang.runtime.files import write_atomically

MAGIC = b"\x89KLB\r\n\x1a\n"  # as in PNG, a transfer that takes the file for text spoils these bytes
VERSION = 1
MAX_BYTES = 1 << 36
MAX_UNPACKED_BYTES = 1 << 30
_MAX_TABLE_BYTES = 1 << 20
_BEST_RATIO = 1032  # that deflate can reach
_PIECE_BYTES = 1 << 12
_HEAD = struct.Struct("<8sII")
_DIGEST_BYTES = hashlib.sha256().digest_size
_AGAIN = "copy the file again, or compile and save it anew"


def bad_binary(path: str | os.PathLike[str], message: str, help: str = _AGAIN) -> NoReturn:
    raise KernelError(Finding(code="bad-binary", message=message, file=os.fspath(path), help=help)) from None


def check_version(path: str | os.PathLike[str], what: str, found: int, newest: int) -> None:
    if found > newest:
        message = f"{what} has version {found}, and this kernellang reads up to {newest}"
        bad_binary(path, message, "it was saved by a newer release: upgrade kernellang")


def unpacked(section: Section) -> bytes:
    """The contents of a section under zlib. One that could be oversized is first measured, a piece at a time."""
    if len(section.contents) * _BEST_RATIO > MAX_UNPACKED_BYTES:
        unpacker, size = zlib.decompressobj(), 0
        for start in range(0, len(section.contents), _PIECE_BYTES):
            size += len(unpacker.decompress(section.contents[start : start + _PIECE_BYTES]))
            if size > MAX_UNPACKED_BYTES:
                raise ValueError(f"a section is oversized: it unpacks to more than {MAX_UNPACKED_BYTES:,} bytes")
    return zlib.decompress(section.contents)


def write_sections(path: str | os.PathLike[str], sections: Mapping[str, Section]) -> None:
    table = json.dumps([[name, section.version, len(section.contents)] for name, section in sections.items()]).encode()
    parts = [_HEAD.pack(MAGIC, VERSION, len(table)), table, *(section.contents for section in sections.values())]
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    write_atomically(path, *parts, digest.digest())


def is_binary(path: str | os.PathLike[str]) -> bool:
    """Whether the file starts as one does."""
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def read_sections(path: str | os.PathLike[str]) -> dict[str, Section]:
    """Nothing is read in bulk until the sizes that the file declares match its own."""
    try:
        with open(path, "rb") as file:
            size, head = os.fstat(file.fileno()).st_size, file.read(_HEAD.size)
            table = file.read(_table_length(path, head, size))
            rows = _rows(path, table, size)
            sections = {name: Section(version, file.read(length)) for name, version, length in rows}
            stored = file.read()
    except OSError as problem:
        bad_binary(path, f"cannot read the file: {problem.strerror}", "give the path that compiled.save() wrote")
    digest = hashlib.sha256(head + table)
    for section in sections.values():
        digest.update(section.contents)
    if digest.digest() != stored:
        bad_binary(path, "the file was altered after it was saved: its checksum does not match")
    return sections


def _table_length(path: str | os.PathLike[str], head: bytes, size: int) -> int:
    if not MAGIC.startswith(head[: len(MAGIC)]):
        bad_binary(path, "this is not a kernellang binary", "give the path that compiled.save() wrote")
    if len(head) < _HEAD.size:
        bad_binary(path, f"the file is truncated: it has only {size} bytes")
    if size > MAX_BYTES:
        bad_binary(path, f"the file is oversized: it has {size:,} bytes, and the limit is {MAX_BYTES:,}")
    _, version, length = _HEAD.unpack(head)
    check_version(path, "the file's format", version, VERSION)
    if length > _MAX_TABLE_BYTES:
        bad_binary(path, "the file was altered: its table of sections is impossibly long")
    if size < _HEAD.size + length:
        bad_binary(path, "the file is truncated: it ends within its table of sections")
    return int(length)


def _rows(path: str | os.PathLike[str], table: bytes, size: int) -> list[tuple[str, int, int]]:
    try:
        rows = [(str(name), int(version), abs(int(length))) for name, version, length in json.loads(table)]
    except (ValueError, TypeError, OverflowError, RecursionError):
        bad_binary(path, "the file was altered: its table of sections cannot be read")
    declared = _HEAD.size + len(table) + sum(length for _, _, length in rows) + _DIGEST_BYTES
    if size != declared:
        fault = "truncated" if size < declared else "oversized"
        bad_binary(path, f"the file is {fault}: it has {size:,} bytes, and declares {declared:,}")
    return rows
