"""Validation and spooling of the files in a command's arguments, before the command runs."""

import json
import os
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from os import PathLike
from stat import S_ISREG
from typing import TYPE_CHECKING

from xdsl_shard.errors import InputError
from xdsl_shard.support.piped_files import (
    STANDARD_STREAM,
    NamedPath,
    export_descriptor,
    get_descriptor,
    is_piped,
    spool_input,
    stat_input,
)
lazy from xdsl_shard.api.checkpoints import find_array_sources
lazy from xdsl_shard.runtime.job import on_first_rank

if TYPE_CHECKING:
    from mpi4py import MPI

_INPUT_OPTIONS = ("program", "plan", "rates", "inputs", "expect")
_ARRAY_OPTIONS = ("inputs", "expect")
_OUTPUT_OPTIONS = ("output", "html")


def prepare_files(args: Namespace, comm: MPI.Comm | None = None) -> None:
    """
    Reject an output path that is also an input, and replace piped inputs in `args` with copies.

    With `comm` the call is collective, and only rank 0 reads the pipes. The replacements are added
    to `args.replaced_paths`, which in a launched rank already has those of the parent process.
    """
    replaced: dict[str, NamedPath] = args.replaced_paths

    def validate_paths() -> list[str]:
        if args.closed_paths:
            hint = "" if comm is None else "; the launcher did not pass it on, so use a FIFO"
            raise InputError(f"{args.closed_paths[0]}: the file descriptor is not open{hint}")
        _require_distinct_output(args)
        return _list_piped_inputs(args)

    if comm is None:
        replaced |= {path: spool_input(path) for path in validate_paths()}
    else:
        broadcast = partial(on_first_rank, comm)
        replaced |= {path: spool_input(path, broadcast) for path in broadcast(validate_paths)}
    for option in _INPUT_OPTIONS:
        if isinstance(value := vars(args).get(option), list):
            setattr(args, option, [replaced.get(path, path) for path in value])
        elif value is not None:
            setattr(args, option, replaced.get(value, value))
    for option, path in _list_paths(args, _OUTPUT_OPTIONS):
        if path == STANDARD_STREAM or (descriptor := get_descriptor(path)) == 1:
            setattr(args, option, STANDARD_STREAM)
        elif descriptor is not None:  # Ranks do not inherit the descriptor.
            exported = NamedPath(path, export_descriptor(descriptor) or path)
            setattr(args, option, replaced.setdefault(path, exported))


def list_closed_paths(args: Namespace) -> list[str]:
    """
    Return the paths in `args` that refer to closed file descriptors.

    Call this before initializing MPI, which may reuse the descriptors.
    """
    return [
        path
        for _, path in _list_paths(args, _INPUT_OPTIONS + _OUTPUT_OPTIONS)
        if path not in args.replaced_paths
        and get_descriptor(path) is not None
        and stat_input(path) is None
    ]


def encode_paths(paths: dict[str, NamedPath]) -> str:
    return json.dumps({key: (path.name, path.path) for key, path in paths.items()})


def decode_paths(text: str | None) -> dict[str, NamedPath]:
    return {key: NamedPath(*fields) for key, fields in json.loads(text or "{}").items()}


def _list_paths(args: Namespace, options: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    for option in options:
        value = vars(args).get(option)
        for path in value if isinstance(value, list) else [] if value is None else [value]:
            yield option, path


def _describe_option(option: str) -> str:
    return "PROGRAM" if option == "program" else f"--{option}"


def _list_piped_inputs(args: Namespace) -> list[str]:
    options_by_inode: dict[tuple[int, int], str] = {}
    paths: list[str] = []
    for option, path in _list_paths(args, _INPUT_OPTIONS):
        if path in args.replaced_paths or not is_piped(path):
            continue
        if (status := stat_input(path)) is None:
            raise InputError(f"{path}: cannot be read")
        if (inode := (status.st_dev, status.st_ino)) in options_by_inode:
            raise InputError(
                f"{path}: {_describe_option(options_by_inode[inode])} and "
                f"{_describe_option(option)} name the same stream, which can be read only once"
            )
        options_by_inode[inode] = option
        paths.append(path)
    return paths


def _list_input_files(args: Namespace) -> Iterator[tuple[str, str | PathLike[str]]]:
    """Yield each input file with its option, including a checkpoint's index and shards."""
    for option, path in _list_paths(args, _INPUT_OPTIONS):
        if path in args.replaced_paths:
            continue
        yield option, path
        if option in _ARRAY_OPTIONS and not is_piped(path):
            for source in find_array_sources(path):
                yield option, source.path
                if source.index_path is not None:
                    yield option, source.index_path


def _require_distinct_output(args: Namespace) -> None:
    for _, output_path in _list_paths(args, _OUTPUT_OPTIONS):
        if output_path == STANDARD_STREAM or output_path in args.replaced_paths:
            continue
        # Use `realpath`, as the writer does. It also removes a `missing/..` component.
        output_status = stat_input(os.path.realpath(output_path))
        if output_status is None or not S_ISREG(output_status.st_mode):
            continue
        for option, path in _list_input_files(args):
            if (status := stat_input(path)) and os.path.samestat(status, output_status):
                raise InputError(
                    f"{output_path}: the output would overwrite the input {path} "
                    f"({_describe_option(option)}); choose another output path"
                )
