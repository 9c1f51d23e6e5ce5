"""Errors that name an ATen op and the line of the user's code that called it."""

# pyright: reportMissingImports=false

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.fx import Node

from xdsl_shard.errors import InputError

_LIBRARY_DIRECTORIES = (Path(str(torch.__file__)).parent, Path(__file__).parent)


def format_source_line(frames: Sequence[tuple[str, object]]) -> str:
    """Return `file:line` of the innermost frame outside PyTorch and this package."""
    for file, line in reversed(frames):
        is_generated = file.startswith(("<eval_with_key>", "<frozen"))
        if not (is_generated or any(map(Path(file).is_relative_to, _LIBRARY_DIRECTORIES))):
            return f"{file}:{line}"
    return "from_torch"


def create_op_error(node: Node, cause: str) -> InputError:
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.stack_trace or "")
    op = node.meta.get("source_op", node.target)
    return InputError(f"{format_source_line(frames)}: {op}: {cause}")
