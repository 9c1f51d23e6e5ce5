"""Finding the safetensors files of a checkpoint, from its directory or its JSON index."""

import json
import os
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from xdsl_shard.errors import InputError
from xdsl_shard.support.piped_files import NamedPath
from xdsl_shard.support.text_files import read_utf8

_DEFAULT_NAMES = ("model.safetensors", "model.safetensors.index.json")
"""The default file names of a checkpoint in a directory, in order of precedence."""


class ArraySource(NamedTuple):
    """A file that contains arrays."""

    path: str | PathLike[str]
    index_path: str | PathLike[str] | None = None
    """The index that lists this file, if any."""
    names: tuple[str, ...] = ()
    """The arrays that the index assigns to this file."""


def find_array_sources(path: str | PathLike[str]) -> list[ArraySource]:
    """Return the array files of `path` if it is a directory or an index, and otherwise `path`."""
    if os.path.isdir(path):
        return [
            source for file in _list_checkpoint_files(Path(path)) for source in _expand_index(file)
        ]
    return _expand_index(path)


def _list_checkpoint_files(directory: Path) -> list[Path]:
    for name in _DEFAULT_NAMES:
        if os.path.lexists(directory / name):
            return [directory / name]
    indices = sorted(directory.glob("[!.]*.safetensors.index.json"))
    if len(indices) > 1:
        names = ", ".join(index.name for index in indices)
        raise InputError(f"{directory}: the directory has several indices; pass one of {names}")
    if files := indices or sorted(directory.glob("[!.]*.safetensors")):
        return files
    raise InputError(f"{directory}: the directory has no .safetensors file")


def _is_json(path: str | PathLike[str]) -> bool:
    """
    Return True if `path` is a JSON file.

    A safetensors file may also start with `{`, but its 8-byte header size contains NUL bytes.
    """
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as stream:
                start = stream.read(256)
            is_object = start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
            return b"\0" not in start and (is_object or Path(path).suffix == ".json")
    return False


def _expand_index(path: str | PathLike[str]) -> list[ArraySource]:
    if not _is_json(path):
        return [ArraySource(path)]
    if isinstance(path, NamedPath):
        raise InputError(f"{path}: an index cannot be piped, since its paths are relative to it")
    try:
        index = json.loads(read_utf8(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(x, str) for x in weight_map.values()):
        raise InputError(f"{path}: expected a 'weight_map' from array names to file names")
    names_by_file: dict[str, list[str]] = {}
    for name, file in weight_map.items():
        names_by_file.setdefault(file, []).append(name)
    # Links are not resolved: a Hugging Face snapshot links its index into a directory of blobs.
    directory = Path(path).parent
    return [ArraySource(directory / x, path, tuple(names)) for x, names in names_by_file.items()]
