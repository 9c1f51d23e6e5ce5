import numpy as np
import pytest
from programs import assert_results
from xdsl.parser import Parser

import xdsl_shard

TENSOR_TYPE = "tensor<4xi32>"
X = np.int32([1, 2, 3, 4])


def build_module(name, op, entry="main"):
    return f"""module {name} {{
      shard.grid @g(shape = 2)
      func.func private @step(%x: {TENSOR_TYPE}) -> {TENSOR_TYPE} {{
        %s = shard.sharding @g split_axes = [[0]] : !shard.sharding
        %split = shard.shard %x to %s : {TENSOR_TYPE}
        %y = arith.{op} %split, %split : {TENSOR_TYPE}
        return %y : {TENSOR_TYPE}
      }}
      func.func @{entry}(%x: {TENSOR_TYPE}) -> {TENSOR_TYPE} {{
        %y = func.call @step(%x) : ({TENSOR_TYPE}) -> {TENSOR_TYPE}
        return %y : {TENSOR_TYPE}
      }}
    }}"""


def run_module(module, **options):
    return xdsl_shard.compile(module, **options)(X)[0].gather().tolist()


def test_entry_is_resolved_in_nested_module():
    text = f"module {{ module {{ {build_module('@inner', 'muli')} }} module @empty {{}} }}"
    assert_results(text, [X], [X * X], ["x"])
    assert run_module(Parser(xdsl_shard.make_context(), text).parse_module()) == [1, 4, 9, 16]


def test_same_named_symbols_in_sibling_modules_are_distinct():
    module = xdsl_shard.parse_module(build_module("@a", "muli") + build_module("@b", "addi"))
    module.verify()
    assert run_module(module, entry="a.main") == [1, 4, 9, 16]
    assert run_module(module, entry="b.main") == [2, 4, 6, 8]
    with pytest.raises(xdsl_shard.InputError, match=r"choose the entry from @a\.main, @b\.main"):
        run_module(module)


@pytest.mark.parametrize(("outer", "inner"), [("main", "main"), ("forward", "other")])
def test_outer_entry_takes_precedence(outer, inner):
    text = build_module("", "muli", outer)[:-1] + build_module("", "addi", inner) + "}"
    assert run_module(xdsl_shard.parse_module(text)) == [1, 4, 9, 16]
