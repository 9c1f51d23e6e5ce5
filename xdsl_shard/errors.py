"""User-facing errors and warnings. Each message has the form `location: cause`."""

import sys
from collections.abc import Iterable
from difflib import get_close_matches
from os import PathLike
from types import UnionType

from xdsl.utils.exceptions import DiagnosticException


class InputError(DiagnosticException):
    """A program, plan, array or option is invalid or unsupported. Exit status 2."""


class RunError(Exception):
    """A valid program failed at run time. Exit status 1."""


class ReplicationWarning(UserWarning):
    """An op has no sharding rule, so its operands are gathered and it runs replicated."""


EXPECTED_ERRORS = (InputError, RunError, MemoryError, RecursionError)
"""Errors that a program or its inputs can cause. They are reported without a traceback."""


def format_error_message(error: BaseException) -> str:
    if isinstance(error, InputError | RunError):
        return str(error)
    if isinstance(error, RecursionError):
        return f"calls nest too deeply; the limit is {sys.getrecursionlimit()} Python frames"
    error_name = "out of memory" if isinstance(error, MemoryError) else type(error).__name__
    return f"{error_name}: {error}" if str(error) else error_name


def get_exit_status(error: BaseException) -> int:
    return 2 if isinstance(error, InputError) else 1


def require_type(
    parameter: str, value: object, types: type | UnionType | tuple[type, ...], expected: str
) -> None:
    """
    Raise `InputError` if `value`, passed as `parameter`, is not an instance of `types`.

    `expected` describes `types` in the message.
    """
    if not isinstance(value, types):
        raise InputError(f"{parameter}: expected {expected}, but got {type(value).__name__}")


def require_path(parameter: str, value: object) -> None:
    require_type(parameter, value, str | PathLike, "a path")


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return a "did you mean" suffix with the closest match to `name`, or "" if there is none."""
    matches = get_close_matches(name, list(candidates), n=1)
    return f"; did you mean '{matches[0]}'?" if matches else ""
