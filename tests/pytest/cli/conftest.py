import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from user_programs import LAYER, LAYER_PLAN, WEIGHT, X

from xdsl_shard.cli import main


class CliResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A temporary working directory that contains `m.mlir`, `p.toml` and `in.npz`."""
    monkeypatch.chdir(tmp_path)
    Path("m.mlir").write_text(LAYER)
    Path("p.toml").write_text(LAYER_PLAN)
    np.savez("in.npz", x=X, weight=WEIGHT)
    return tmp_path


@pytest.fixture
def cli(capfd):
    """A function that runs `xdsl-shard ARGUMENTS` in this process and returns a `CliResult`."""

    def run_cli(arguments):
        return CliResult(main(shlex.split(arguments)), *capfd.readouterr())

    return run_cli


@pytest.fixture
def cli_error(cli):
    """
    A function that runs the CLI, asserts exit status 2, and returns the one-line error message.
    """

    def get_error_message(arguments):
        status, out, err = cli(arguments)
        assert (status, out, err.count("\n")) == (2, "", 1), err
        return err.removeprefix("error: ").strip()

    return get_error_message


@pytest.fixture
def cli_argv():
    """A function that returns the argv to run `xdsl-shard ARGUMENTS` in a subprocess."""
    return lambda arguments: [sys.executable, "-m", "xdsl_shard", *shlex.split(arguments)]
