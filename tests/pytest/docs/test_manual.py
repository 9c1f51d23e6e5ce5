"""
Run the manual's `sh` and `python` blocks in order, in one temporary directory for each page.

A block whose first line is a comment with a file name is saved as that file instead.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from xdsl_shard.cli import main

ROOT = Path(__file__).parents[3]
GUIDE_TOPICS = ("tutorial", "plans", "python", "check", "extending", "interpreters", "cluster")
RUNNABLE_PAGES = [
    "README.md",
    "examples/README.md",
    "docs/reference/command-line.md",
    *(f"docs/guide/{topic}.md" for topic in GUIDE_TOPICS),
]
MANUAL_PAGES = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))
ALL_PAGES = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "examples/README.md", *MANUAL_PAGES]
LINK = re.compile(r"\]\(([\w./-]*)#?([\w-]*)\)")
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "xdsl-shard" and not set(line) & set("|<>*$"):
        assert main(arguments) == 0, line
    else:
        subprocess.run(line, shell=True, check=True, timeout=120)


@pytest.mark.parametrize("page", RUNNABLE_PAGES)
def test_page_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace = {"__name__": __name__}
    for language, code in BLOCK.findall((ROOT / page).read_text()):
        if file := re.match(r"(?:#|//) (\w+\.\w+)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python" and ("import torch" not in code or find_spec("torch_mlir")):
            exec(compile(code, page, "exec"), namespace)
        elif language == "sh" and not re.search(r"^(pip|make) ", code, re.MULTILINE):
            for line in filter(None, code.replace("\\\n", "").splitlines()):
                run_command(line)


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings)}


@pytest.mark.parametrize("page", ALL_PAGES)
def test_links_resolve(page):
    source = ROOT / page
    for path, anchor in LINK.findall(source.read_text()):
        target = source.parent / path if path else source
        assert target.exists(), path
        assert not anchor or anchor in get_anchors(target), f"{path}#{anchor}"


def test_index_links_to_every_page():
    linked = {f"docs/{path}" for path, _ in LINK.findall((ROOT / "docs/README.md").read_text())}
    assert set(MANUAL_PAGES) - linked == {"docs/README.md"}
