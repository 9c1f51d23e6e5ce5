"""
Control-flow ops. xDSL's implementations expect integers as attributes, and importing any of them
loads all its interpreters, which would increase startup time by 10%.
"""

from xdsl.dialects import cf, func, scf
from xdsl.dialects.builtin import IndexType
from xdsl.interpreter import (
    Interpreter,
    InterpreterFunctions,
    PythonValues,
    ReturnedValues,
    Successor,
    impl,
    impl_callable,
    impl_terminator,
    register_impls,
)
from xdsl.ir import Operation

from xdsl_shard.dialects.element_types import get_numpy_dtype
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.patches.scf import decode_loop_bounds, encode_loop_counter
from xdsl_shard.errors import RunError


def _return_from_region(
    _functions: object, _interpreter: Interpreter, _op: Operation, args: PythonValues
):
    return ReturnedValues(args), ()


@register_impls
class ControlFunctions(InterpreterFunctions):
    run_return = impl_terminator(func.ReturnOp)(_return_from_region)
    run_yield = impl_terminator(scf.YieldOp)(_return_from_region)
    run_condition = impl_terminator(scf.ConditionOp)(_return_from_region)

    @impl_callable(func.FuncOp)
    def call_function(self, interpreter: Interpreter, op: func.FuncOp, args: PythonValues):
        if op.is_declaration:
            return interpreter.call_external(op.sym_name.data, op, args)
        return interpreter.run_ssacfg_region(op.body, args, op.sym_name.data)

    @impl(func.CallOp)
    def run_call(self, interpreter: Interpreter, op: func.CallOp, args: PythonValues):
        return interpreter.call_op(op.callee, args)

    @impl(scf.IfOp)
    def run_if(self, interpreter: Interpreter, op: scf.IfOp, args: PythonValues):
        return interpreter.run_ssacfg_region(op.regions[0 if args[0] else 1], (), "if")

    @impl(scf.WhileOp)
    def run_while(self, interpreter: Interpreter, op: scf.WhileOp, args: PythonValues):
        while (
            condition_and_values := interpreter.run_ssacfg_region(op.before_region, args, "while")
        )[0]:
            args = interpreter.run_ssacfg_region(op.after_region, condition_and_values[1:], "do")
        return condition_and_values[1:]

    @impl(scf.ForOp)
    def run_for(self, interpreter: Interpreter, op: scf.ForOp, args: PythonValues):
        start, end, step = decode_loop_bounds(op, args[:3])
        if step <= 0:
            raise RunError(f"{describe_op(op)}: the step must be positive, but is {step}")
        scalar_type = int if isinstance(op.lb.type, IndexType) else get_numpy_dtype(op.lb.type).type
        carried = args[3:]
        for induction_value in range(start, end, step):
            counter = scalar_type(encode_loop_counter(op, induction_value))
            carried = interpreter.run_ssacfg_region(op.body, (counter, *carried), "for")
        return carried

    @impl(scf.IndexSwitchOp)
    def run_index_switch(self, interpreter: Interpreter, op: scf.IndexSwitchOp, args: PythonValues):
        regions = dict(zip(op.cases.get_values(), op.case_regions))
        return interpreter.run_ssacfg_region(regions.get(args[0], op.default_region), (), "case")

    @impl(scf.ExecuteRegionOp)
    def run_execute_region(
        self, interpreter: Interpreter, op: scf.ExecuteRegionOp, args: PythonValues
    ):
        return interpreter.run_ssacfg_region(op.regions[0], (), "execute_region")


@register_impls
class BranchFunctions(InterpreterFunctions):
    @impl_terminator(cf.BranchOp)
    def run_branch(self, interpreter: Interpreter, op: cf.BranchOp, args: PythonValues):
        return Successor(op.successor, args), ()

    @impl_terminator(cf.ConditionalBranchOp)
    def run_conditional_branch(
        self, interpreter: Interpreter, op: cf.ConditionalBranchOp, args: PythonValues
    ):
        block_arguments = op.then_arguments if args[0] else op.else_arguments
        return Successor(
            op.successors[0 if args[0] else 1], interpreter.get_values(block_arguments)
        ), ()

    @impl_terminator(cf.SwitchOp)
    def run_switch(self, interpreter: Interpreter, op: cf.SwitchOp, args: PythonValues):
        cases = [] if op.case_values is None else list(op.case_values.get_values())
        if args[0] not in cases:
            return Successor(op.default_block, interpreter.get_values(op.default_operands)), ()
        case_index = cases.index(args[0])
        return Successor(
            op.case_blocks[case_index], interpreter.get_values(op.case_operand[case_index])
        ), ()

    @impl(cf.AssertOp)
    def run_assert(self, interpreter: Interpreter, op: cf.AssertOp, args: PythonValues):
        if not args[0]:
            raise RunError(f"{describe_op(op)}: {op.msg.data}")
        return ()
