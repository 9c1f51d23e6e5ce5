import re
from pathlib import Path

from xdsl_shard.universe import UNIVERSE

FILECHECK = Path(__file__).parents[2] / "filecheck"
FIRST_PASS = re.compile(r"^// RUN: xdsl-opt .*?-p '?([\w-]+)", re.MULTILINE)


def test_every_pass_starts_a_filecheck_pipeline():
    sources = (path.read_text() for path in FILECHECK.glob("**/*.mlir"))
    tested = {name for source in sources for name in FIRST_PASS.findall(source)}
    assert set(UNIVERSE.all_passes) - tested == set()
