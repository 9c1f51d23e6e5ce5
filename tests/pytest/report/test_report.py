import io
import json
import re
import sys
from dataclasses import asdict, replace
from html.parser import HTMLParser

import numpy as np
import pytest
from explained_programs import (
    UNSAFE_NAME,
    build_layers_plan,
    build_layers_source,
    build_unsafe_name_report,
    compile_layers,
)
from rich.console import Console

import xdsl_shard
from xdsl_shard.cli import main
from xdsl_shard.cost.estimate import Collective
from xdsl_shard.report.drawing import escape_unprintable
from xdsl_shard.report.grouping import format_pattern, format_ranges, partition_into_exact_patterns


@pytest.fixture
def run_explain(tmp_path, capsys):
    def run_command(*options, text=None, plan=None, status=0):
        if text is None:
            text, plan = build_layers_source(2), build_layers_plan(2)
        (tmp_path / "model.mlir").write_text(text)
        if plan is not None:
            (tmp_path / "plan.toml").write_text(plan)
            options = ("--plan", tmp_path / "plan.toml", *options)
        assert main(["explain", str(tmp_path / "model.mlir"), *map(str, options)]) == status
        out, err = capsys.readouterr()
        assert status or not err
        return err if status else out

    return run_command


def test_line_count_is_independent_of_layer_count():
    text = compile_layers(32).explain().to_text()
    assert len(text.splitlines()) == len(compile_layers(3).explain().to_text().splitlines()) < 35
    assert re.search(r"layers\.\{0\.\.31\}\.up +8x16xf32 +\[\[\], tp\] +8x8", text)
    assert "shard.all_reduce over tp: 128 B, once in each of 32 places" in text
    assert "model.mlir:{5,7,…,67}" in text
    assert re.search(r"following 'layers\.\{0\.\.31\}\.(up|down)'", text)


def test_name_pattern_matches_only_input_names():
    names = ["b1.c0", "b1.c1", "b1.c2", "b2.c0"]
    assert [format_pattern(group) for group in partition_into_exact_patterns(names)] == [
        "b1.c{0..2}",
        "b2.c0",
    ]
    assert format_pattern(["w00", "w01", "w02"]) == "w0{0..2}"
    assert format_ranges([9, 0, 1, 2, 4, 5]) == "0..2,4,5,9"


def test_collectives_are_grouped_only_if_equal_except_for_layer_index():
    report = compile_layers(1).explain()
    first = Collective("shard.all_gather", [0], 8, 1, "a needs [0], following 'w1'", "m.mlir:1")
    others = [
        replace(first, cause="a needs [1], following 'w1'"),
        replace(first, bytes=16),
        replace(first, count=None),
        replace(first, cause="a needs [0], following 'w2'", location=None),
    ]
    text = replace(report, cost=replace(report.cost, collectives=[first, *others])).to_text()
    assert text.count("shard.all_gather") == 4
    assert "an unknown number of times" in text


def test_devices_with_different_costs_are_listed_separately():
    text = compile_layers(1, device_count=3).explain().to_text()
    assert re.search(r"\n  0,1 .* 640 flop", text) and re.search(r"\n  2 .* 768 flop", text)
    assert "8x(5..6)" in text


def test_json_has_cost_fields_at_top_level(run_explain, tmp_path):
    fields = json.loads(run_explain("--json"))
    cost = asdict(xdsl_shard.compile(tmp_path / "model.mlir", tmp_path / "plan.toml").cost())
    assert {key: fields[key] for key in cost} == cost
    assert fields["arguments"][1] == {
        "name": "layers.0.up",
        "element_type": "f32",
        "shape": [8, 16],
        "layout": "[[], tp]",
        "split_axes": [[], [0]],
        "shard_sizes": [[8, 8], [8, 8]],
    }


def test_rates_file_determines_estimated_time(run_explain, tmp_path):
    (rates := tmp_path / "rates.toml").write_text(
        "flops_per_second = inf\n[axes.tp]\nlatency_seconds = 3"
    )
    fields = json.loads(run_explain("--json", "--rates", rates), parse_constant=pytest.fail)
    assert fields["seconds"] == pytest.approx(6, rel=1e-3)
    assert "6 s a call" in run_explain("--rates", rates)


def test_invalid_file_paths_exit_with_status_2(run_explain, tmp_path):
    assert "missing.toml" in run_explain("--rates", tmp_path / "missing.toml", status=2)
    assert "cannot be written" in run_explain("--html", tmp_path / "no" / "page.html", status=2)


def test_color_is_enabled_only_on_terminals(run_explain, monkeypatch):
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b" not in run_explain()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\x1b[" in run_explain()
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in run_explain()


def test_ascii_stream_gets_ascii_diagram(run_explain, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    run_explain()
    assert b"|  0  |  1  |" in stream.buffer.getvalue()


def test_explain_does_not_execute_program(run_explain, monkeypatch, tmp_path):
    monkeypatch.setattr("xdsl_shard.api.executable.Executable.run", pytest.fail)
    assert run_explain("--html", tmp_path / "page.html") == ""
    assert "<svg" in (tmp_path / "page.html").read_text(encoding="utf-8")


DYNAMIC_PROGRAM = """
func.func @main(%x: tensor<?x4xf32>, %n: index) -> tensor<?x4xf32> {
  %y = arith.addf %x, %x : tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}"""
ROW_PLAN = 'grid = { dp = 2 }\n[arguments]\nx = ["dp"]'


def test_dynamic_sizes_are_assumed_unless_arguments_are_provided(run_explain):
    text = run_explain(text=DYNAMIC_PROGRAM, plan=ROW_PLAN)
    assert re.search(r"\?x4xf32 +\[dp, \[\]\] +\?x4", text) and "Assumptions" in text
    program = xdsl_shard.compile(
        xdsl_shard.parse_module(DYNAMIC_PROGRAM), xdsl_shard.Plan.parse(ROW_PLAN)
    )
    text = str(program.explain(np.zeros((5, 4), np.float32), 1))
    assert "(2..3)x4" in text and "Assumptions" not in text


def test_report_of_empty_program_on_one_device(run_explain):
    text = run_explain(text="func.func @main() {\n return\n}")
    assert "@main on 1 device" in text and "Collectives (none)" in text


def test_report_of_spmd_program(run_explain):
    program = """shard.grid @g(shape = 2)
    func.func @main(%x: tensor<3xf32>) -> tensor<6xf32> {
      %y = shard.all_gather %x on @g grid_axes = [0] gather_axis = 0 : tensor<3xf32> -> tensor<6xf32>
      return %y : tensor<6xf32>
    }"""
    text = run_explain("--spmd", text=program)
    assert "shard.all_gather over axis 0: 12 B, once  model.mlir:3" in text
    assert json.loads(run_explain("--spmd", "--json", text=program))["results"][0]["layout"] is None


def test_op_without_sharding_rule_is_listed(run_explain):
    program = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %y = "test.op"(%x) : (tensor<4xf32>) -> tensor<4xf32>
      return %y : tensor<4xf32>
    }"""
    text = run_explain(text=program, plan=ROW_PLAN)
    assert "model.mlir:2: test.op: every device runs all of it, and receives up to 8 B" in text


def test_program_repr_contains_report():
    program = compile_layers(1)
    Console(file=(stream := io.StringIO())).print(program)
    assert "shard.all_reduce" in stream.getvalue() and "<svg" in program._repr_html_()


@pytest.mark.parametrize("width", [20, 60, 1000])
def test_names_are_escaped_in_terminal_output(width):
    report = build_unsafe_name_report()
    colored_text = report.to_text(width, colour=True)
    uncolored_text = re.sub(r"\x1b\[[0-9;]*m", "", colored_text)
    assert all(line.isprintable() and len(line) <= width for line in uncolored_text.split("\n"))
    assert width < 1000 or uncolored_text.count(escape_unprintable(UNSAFE_NAME)) >= 10
    assert json.loads(report.to_json())["entry"] == UNSAFE_NAME and report.to_json().isascii()
    assert escape_unprintable(UNSAFE_NAME) in report.arguments[0].layout.__rich__().plain


def test_names_are_escaped_in_html():
    report, tags, texts = build_unsafe_name_report(), set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(report.to_html() + report.arguments[0].layout._repr_html_())
    assert not tags & {"img", "script", "link", "src", "href", "onerror"}
    assert "".join(texts).count(escape_unprintable(UNSAFE_NAME)) >= 15
