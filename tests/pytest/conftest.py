from contextlib import ExitStack

import pytest

from xdsl_shard.codegen.target import override_target


@pytest.fixture
def set_target():
    """Provide a function that overrides fields of the target until the test ends."""
    with ExitStack() as stack:
        yield lambda **changes: stack.enter_context(override_target(**changes))
