import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[3] / "docs"
RENDERERS = runpy.run_path(str(DOCS / "generate_reference.py"))["RENDERERS"]


@pytest.mark.parametrize("file_name", RENDERERS)
def test_generated_page_is_current(file_name):
    actual = (DOCS / "reference" / file_name).read_text(encoding="utf-8")
    assert actual == RENDERERS[file_name](), f"{file_name} is out of date: run `make docs`"
