"""Inputs that only one process can read, once: standard input, FIFOs and `/dev/fd/N`."""

import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from tempfile import mkstemp

from xdsl_shard.errors import InputError

STANDARD_STREAM = "-"
"""The path that means standard input for an input, and standard output for an output."""

_DESCRIPTOR_PATH = re.compile(r"/(?:dev|proc/self)/fd/([0-9]+)")
_STANDARD_DESCRIPTORS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class NamedPath(PathLike[str]):
    """A path that opens `path`, and appears in messages as `name`."""

    name: str
    path: str

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.name


def get_descriptor(path: str | PathLike[str]) -> int | None:
    """Return the file descriptor for a `path` such as `/dev/stdin` or `/dev/fd/63`, or None."""
    match = _DESCRIPTOR_PATH.fullmatch(os.fspath(path))
    return int(match[1]) if match else _STANDARD_DESCRIPTORS.get(os.fspath(path))


def export_descriptor(descriptor: int) -> str | None:
    """Return a path by which other local processes open `descriptor`, or None without procfs."""
    path = f"{os.path.realpath('/proc/self')}/fd/{descriptor}"
    return path if os.path.exists(path) else None


def is_piped(path: str | PathLike[str]) -> bool:
    """Return True if a second read of `path`, or another process, may get different contents."""
    return path == STANDARD_STREAM or get_descriptor(path) is not None or Path(path).is_fifo()


def stat_input(path: str | PathLike[str]) -> os.stat_result | None:
    """
    Return the status of `path`, or None if it is missing or inaccessible. The read reports that
    error.
    """
    try:
        return os.stat(0 if path == STANDARD_STREAM else path)
    except OSError:
        return None


def spool_input(
    path: str | PathLike[str], broadcast: Callable[[Callable[[], bytes]], bytes] | None = None
) -> NamedPath:
    """
    Copy a piped input to a temporary file, which exists as long as the returned path does.

    `broadcast(read_chunk)` calls `read_chunk` on one rank, and returns the chunk on every rank.
    """
    name = "<stdin>" if path == STANDARD_STREAM else str(path)
    descriptor, temporary_path = mkstemp(prefix="xdsl-shard-")
    exported_path = export_descriptor(descriptor)
    spooled = NamedPath(name, exported_path or temporary_path)
    weakref.finalize(spooled, os.close, descriptor)
    if exported_path is None:
        weakref.finalize(spooled, os.unlink, temporary_path)
    else:
        os.unlink(temporary_path)  # Unlink now, so that no file remains even after SIGKILL.
    chunks = _read_chunks(path, name)

    def read_chunk() -> bytes:
        return next(chunks, b"")

    with open(descriptor, "wb", closefd=False) as copy:
        while chunk := read_chunk() if broadcast is None else broadcast(read_chunk):
            copy.write(chunk)
    return spooled


def _read_chunks(path: str | PathLike[str], name: str) -> Iterator[bytes]:
    descriptor = 0 if path == STANDARD_STREAM else get_descriptor(path)
    if descriptor == 0 and sys.stdin is None:  # Its number may have been reused since start-up.
        raise InputError(f"{name}: standard input is closed")
    try:
        with open(
            path if descriptor is None else descriptor, "rb", closefd=descriptor is None
        ) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                yield chunk
                if len(chunk) < _CHUNK_BYTES:  # A terminal reports the end of input only once.
                    return
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None
