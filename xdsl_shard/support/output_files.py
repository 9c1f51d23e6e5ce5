"""Atomic writes of output files."""

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from stat import S_IMODE
from tempfile import TemporaryDirectory

from xdsl_shard.errors import InputError, RunError
from xdsl_shard.support.piped_files import STANDARD_STREAM


def _is_stream(path: Path) -> bool:
    """Return True for a pipe or a device, such as `/dev/stdout`, which must not be replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


def require_writable(path: str | PathLike[str] | None) -> None:
    """Raise `InputError` if `path` is not writable. None or `-` means standard output."""
    if path in (None, STANDARD_STREAM):
        return
    try:
        if (target := Path(path)).is_dir() or os.fspath(path).endswith(os.sep):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if not _is_stream(target):
            TemporaryDirectory(prefix=".", dir=Path(os.path.realpath(target)).parent).cleanup()
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None


@contextmanager
def write_atomically(path: str | PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` only if the block succeeds."""
    require_writable(path)
    is_stream = path == STANDARD_STREAM or _is_stream(Path(path))
    target = Path(os.path.realpath(path))
    try:
        with TemporaryDirectory(prefix=".", dir=None if is_stream else target.parent) as directory:
            (temporary_path := Path(directory, "output")).touch()
            # A library may replace the temporary file with one that only its owner can read.
            mode = (target if target.exists() else temporary_path).stat().st_mode
            yield temporary_path
            with temporary_path.open("rb") as contents:
                if path == STANDARD_STREAM:
                    sys.stdout.flush()
                    return shutil.copyfileobj(contents, sys.stdout.buffer)
                if is_stream:
                    with open(path, "wb") as stream:
                        return shutil.copyfileobj(contents, stream)
                os.fsync(contents.fileno())
            temporary_path.chmod(S_IMODE(mode))
            temporary_path.replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"{path}: cannot be written: {error.strerror}") from None


def write_text(path: str | PathLike[str] | None, text: str) -> None:
    """Write `text` atomically to `path`, or to standard output if `path` is None."""
    if path is None:
        sys.stdout.write(text)
        return
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
