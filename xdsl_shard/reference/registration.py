"""Register one implementation for several op types, which xDSL's decorators do not support."""

from collections.abc import Callable

from xdsl.interpreter import InterpreterFunctions, PythonValues, impl, register_impls
from xdsl.ir import Operation


def impl_ops[Method: Callable[..., PythonValues]](
    *op_types: type[Operation],
) -> Callable[[Method], Method]:
    """Like `impl`, for all of `op_types`. Decorate the class with `register_op_impls`."""

    def decorate(method: Method) -> Method:
        vars(method)["op_types"] = op_types
        return method

    return decorate


def register_op_impls[Functions: InterpreterFunctions](
    functions: type[Functions],
) -> type[Functions]:
    """Like `register_impls`, but also register the methods decorated with `impl_ops`."""
    for method in list(vars(functions).values()):
        for op_type in getattr(method, "op_types", ()):
            setattr(functions, f"run_{op_type.name}", impl(op_type)(method))
    return register_impls(functions)
