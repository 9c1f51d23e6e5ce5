"""Reads UTF-8 and TOML input, and reports failures as `InputError`."""

import os
import tomllib
from os import PathLike
from pathlib import Path
from typing import Any

from xdsl_shard.errors import InputError, require_path, require_type


def read_utf8(path: str | PathLike[str], decode_error_message: str = "not UTF-8 text") -> str:
    require_path("path", path)
    if isinstance(path, str) and ("\n" in path or "{" in path) and not os.path.lexists(path):
        raise InputError(
            f"{path[:40]!r}: no such file; parse text with parse_module, Plan.parse or Rates.parse"
        )
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: {decode_error_message}") from None


def parse_toml(text: str, source: str) -> dict[str, Any]:
    require_type("text", text, str, "a string")
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{source}: not valid TOML: {error}") from None
