"""Helpers that check syntax and semantics against upstream `mlir-opt`, if it is installed."""

import shutil
import subprocess
from io import StringIO

import pytest
from xdsl.printer import Printer

requires_mlir = pytest.mark.skipif(shutil.which("mlir-opt-22") is None, reason="needs mlir-opt-22")


def run_mlir_opt(text, *options):
    process = subprocess.run(
        ["mlir-opt-22", *options], input=text, capture_output=True, text=True, timeout=60
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def format_module(module, generic=False):
    stream = StringIO()
    Printer(stream, print_generic_format=generic).print_op(module)
    return stream.getvalue()
