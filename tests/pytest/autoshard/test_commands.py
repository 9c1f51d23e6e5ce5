"""`xdsl-shard search` and `xdsl-shard calibrate`."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
from small_programs import build_two_matmul_source

import xdsl_shard
from xdsl_shard import Plan, Rates
from xdsl_shard.autoshard.calibration import fit_rates
from xdsl_shard.cli import main


@pytest.fixture
def search_cli(tmp_path, monkeypatch, capsys):
    """
    A function that runs `xdsl-shard search mlp.mlir OPTIONS` and returns (status, stdout, stderr).
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("xdsl_shard.autoshard.plan_search._MAX_LOCAL_SEARCH_PLANS", 0)
    (tmp_path / "mlp.mlir").write_text(build_two_matmul_source(16, 256, 1024))
    return lambda options: (main(["search", "mlp.mlir", *options.split()]), *capsys.readouterr())


def test_search_writes_plan_and_compares_it_with_baselines(search_cli):
    status, out, err = search_cli("--grid tp=2 --memory-limit 1.5MiB -o plan.toml")
    assert (status, err) == (0, "")
    assert Plan.load("plan.toml").arguments["up"] == [[], "tp"]
    rows = [(line[:13].strip(), "over the limit" in line) for line in out.splitlines()[1:]]
    assert rows == [("found", False), ("data parallel", True), ("no sharding", True)]


def test_search_uses_partial_plan_and_rates(search_cli, tmp_path):
    (tmp_path / "partial.toml").write_text('grid = { tp = 2 }\narguments = { x = ["tp"] }')
    (tmp_path / "rates.toml").write_text("[axes.tp]\nlatency_seconds = 1")
    status, out, err = search_cli("--plan partial.toml --rates rates.toml")
    assert status == 0 and "data parallel" in err
    assert not xdsl_shard.compile("mlp.mlir", Plan.parse(out)).cost().collectives


def test_infeasible_memory_limit_reports_required_bytes(search_cli, tmp_path):
    status, _, err = search_cli("--grid tp=2 --memory-limit 1kB -o plan.toml")
    assert status == 1 and not (tmp_path / "plan.toml").exists()
    required_bytes = re.search(
        r"fits in 1000 bytes; the minimum-memory plan requires (\d+) \(1.05 MiB\)", err
    )[1]
    assert search_cli(f"--grid tp=2 --memory-limit {required_bytes}")[0] == 0


def test_search_timeout_is_reported(search_cli):
    status, out, _ = search_cli("--grid tp=2 --time-limit 0 -o plan.toml")
    assert status == 0 and "best plan so far" in out
    assert Plan.load("plan.toml").arguments == {"x": ["tp"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--grid or --plan is required"),
        ("--grid 2x2", "expected names and sizes"),
        ("--grid a=2,a=2", "the same name"),
        ("--grid a=0", "needs a positive integer size"),
        ("--grid a=2 --memory-limit lots", "expected bytes"),
        ("--grid a=2 --time-limit nan", "not negative"),
        ("--grid a=2 --rates none.toml", "none.toml: No such file"),
        ("--grid a=2 -o none/plan.toml", "cannot be written"),
    ],
)
def test_invalid_options_are_rejected(search_cli, options, message):
    status, out, err = search_cli(options)
    assert (status, out) == (2, "") and message in err


def test_calibration_recovers_true_rates():
    true_rates = Rates(flops_per_second=8e10, memory_bytes_per_second=4e9, op_seconds=1e-7)
    sizes = {
        "op_seconds": (1, 1, 1),
        "memory_bytes_per_second": (1, 2000, 2000),
        "flops_per_second": (2000, 2000, 2000),
    }
    probes = {}
    for name, size in sizes.items():
        program = xdsl_shard.compile(xdsl_shard.parse_module(build_two_matmul_source(*size)))
        probes[name] = program, program.cost(rates=true_rates).seconds
    fitted_rates = fit_rates(Rates(), probes)
    for name in sizes:
        assert getattr(fitted_rates, name) == pytest.approx(getattr(true_rates, name), rel=0.01)


@pytest.mark.slow
def test_calibrate_writes_rates_for_each_grid_axis(tmp_path):
    command = ["calibrate", "--grid", "a=2,b=2", "-o", path := tmp_path / "rates.toml"]
    subprocess.run([sys.executable, "-m", "xdsl_shard", *command], check=True)
    rates = Rates.load(path)
    assert list(rates.axes) == ["a", "b"] and replace(rates, axes={}) != Rates()
