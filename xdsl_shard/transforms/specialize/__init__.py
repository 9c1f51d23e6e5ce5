"""Shape specialization: infer a program's dynamic dimensions from its argument shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from xdsl.dialects import func, scf, tensor
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.element_types import get_static_shape
from xdsl_shard.dialects.locations import describe_op
from xdsl_shard.dialects.shard import ShardOp
from xdsl_shard.errors import InputError
from xdsl_shard.transforms.specialize.folding import ConstantFolder
from xdsl_shard.transforms.specialize.refinement_rules import refine_op
from xdsl_shard.transforms.specialize.type_refinement import (
    Shape,
    cast_operand,
    generalize_shapes,
    get_tensor_shape,
    refine_value,
    strip_cast,
    strip_operand_casts,
)
from xdsl_shard.transforms.to_linalg import has_lowering, lower_op, lower_to_linalg
from xdsl_shard.transforms.to_linalg.scalars import get_splat_value

_ERASABLE_OP_NAMES = ("arith.constant", "tensor.cast", "tensor.dim", "tensor.from_elements")


def specialize_shapes(
    module: ModuleOp, entry: FuncOp, shapes: Sequence[tuple[int, ...] | None]
) -> None:
    """
    Specialize `module` in place for the argument `shapes` of `entry`, and lower it to linalg.

    A shape of None leaves that argument's type unchanged. A dimension stays dynamic if it depends
    on data, or on an op with no refinement rule. TOSA ops on tensors are lowered after their
    operands are refined, so that they broadcast without a run-time check.
    """
    for op in [op for op in module.walk() if has_lowering(op)]:
        if op.dialect_name() != "tosa" or op.name in ("tosa.cond_if", "tosa.yield"):
            lower_op(op)
    if not any(_has_dynamic_shape(op) or isinstance(op, tensor.DimOp) for op in module.walk()):
        lower_to_linalg(module)
        return
    functions = {op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp)}
    specializer = _Specializer(functions)
    if callers := [op for op in _find_calls(module) if specializer.get_callee(op) is entry]:
        unspecialized = specializer.clone_function(entry)
        for call in callers + [
            op for op in _find_calls(unspecialized) if specializer.get_callee(op) is entry
        ]:
            call.callee = SymbolRefAttr(unspecialized.sym_name)
    declared_counts = [len(_find_binding_annotations(argument)) for argument in entry.args]
    specializer.specialize_function(entry, shapes)
    specializer.erase_replaced_functions()
    # A folded branch may leave its result's annotation on an argument, which it must not bind.
    for argument, count in zip(entry.args, declared_counts):
        if len(bindings := _find_binding_annotations(argument)) > count:
            for annotation in sorted(bindings, key=list(entry.walk()).index)[count:]:
                annotation.annotate_for_users = UnitAttr()
    lower_to_linalg(module)
    for op in list(module.walk(reverse=True)):
        if op.name in _ERASABLE_OP_NAMES and not op.results[0].uses:
            Rewriter.erase_op(op)


def _find_binding_annotations(value: SSAValue) -> list[ShardOp]:
    """Return the `shard.shard` ops that annotate `value` itself, not its users."""
    users = (use.operation for use in value.uses)
    return [op for op in users if isinstance(op, ShardOp) and not op.for_users]


def _has_dynamic_shape(op: Operation) -> bool:
    arguments = op.args if isinstance(op, FuncOp) and op.body.blocks else ()
    return any(None in get_tensor_shape(value) for value in (*op.operands, *op.results, *arguments))


def _find_calls(root: Operation) -> list[func.CallOp]:
    return [op for op in root.walk() if isinstance(op, func.CallOp)]


def _get_refined_shapes(values: Sequence[SSAValue]) -> list[Shape]:
    return [get_tensor_shape(strip_cast(value)) for value in values]


def _refine_values(values: Sequence[SSAValue], shapes: Sequence[Shape]) -> None:
    for value, shape in zip(tuple(values), shapes):
        refine_value(value, shape)


def _cast_trailing_operands(op: Operation, shapes: Sequence[Shape]) -> None:
    """Cast the last `len(shapes)` operands of `op` to `shapes`."""
    strip_operand_casts(op)
    for index, shape in enumerate(shapes, len(op.operands) - len(shapes)):
        cast_operand(op, index, shape)


def _get_terminator(block: Block) -> Operation:
    return cast(Operation, block.last_op)


@dataclass
class _Specializer:
    """Visits ops in order. It follows calls, and revisits a loop until its shapes are stable."""

    functions: dict[str, FuncOp]
    versions: dict[tuple[FuncOp, tuple[Shape, ...]], FuncOp] = field(default_factory=dict)
    active_functions: set[FuncOp] = field(default_factory=set)
    constant_folder: ConstantFolder = field(default_factory=ConstantFolder)

    def get_callee(self, op: func.CallOp) -> FuncOp | None:
        return self.functions.get(op.callee.string_value())

    def clone_function(self, function: FuncOp) -> FuncOp:
        name = f"{function.sym_name.data}_{len(self.functions)}"
        while name in self.functions:
            name += "_"
        clone = self.functions[name] = function.clone()
        clone.sym_name, clone.sym_visibility = StringAttr(name), StringAttr("private")
        Rewriter.insert_op(clone, InsertPoint.after(function))
        return clone

    def erase_replaced_functions(self) -> None:
        """Erase the private functions that became unreachable through specialization."""
        candidates = [
            f for (original, _), clone in self.versions.items() for f in (original, clone)
        ]
        unused = dict.fromkeys(f for f in candidates if f.sym_visibility == StringAttr("private"))
        worklist = [function for function in self.functions.values() if function not in unused]
        while worklist:
            for callee in map(self.get_callee, _find_calls(worklist.pop())):
                if callee is not None and callee in unused:
                    del unused[callee]
                    worklist.append(callee)
        for function in unused:
            Rewriter.erase_op(function)

    def specialize_function(self, function: FuncOp, shapes: Sequence[Shape | None]) -> None:
        for index, (argument, shape) in enumerate(zip(function.args, shapes, strict=True)):
            try:
                if shape is not None and get_tensor_shape(argument):
                    refine_value(argument, shape)
            except VerifyException as error:
                raise InputError(f"{describe_op(function)}: argument {index}: {error}") from None
        for block in function.body.blocks:
            self.specialize_block(block)
        if len(function.body.blocks) == 1:
            strip_operand_casts(_get_terminator(function.body.block))
        function.update_function_type()

    def specialize_block(self, block: Block) -> None:
        for op in list(block.ops):
            try:
                self.specialize_op(op)
            except VerifyException as error:
                raise InputError(f"{describe_op(op)}: {error}") from None

    def specialize_op(self, op: Operation) -> None:
        match op:
            case func.CallOp():
                self.specialize_call(op)
            case _ if op.dialect_name() == "tosa" and op.results and not op.regions:
                strip_operand_casts(op)
                lower_op(op)
            case scf.IfOp() if (condition := get_splat_value(op.cond)) is not None:
                self.inline_branch(
                    op, (op.true_region if condition else op.false_region).first_block
                )
            case scf.ForOp() | scf.WhileOp() if _has_dynamic_shape(op):
                self.specialize_loop(op)
            case _:
                for region in op.regions:
                    for block in region.blocks:
                        self.specialize_block(block)
                if isinstance(op, scf.IfOp | scf.IndexSwitchOp):
                    self.join_branches(op)
                elif _has_dynamic_shape(op) or isinstance(op, tensor.CastOp):
                    refine_op(op)
                self.constant_folder.fold_op(op)

    def specialize_call(self, op: func.CallOp) -> None:
        callee = self.get_callee(op)
        if callee is None or callee.is_declaration or callee in self.active_functions:
            return
        shapes = _get_refined_shapes(op.arguments)
        if (version := self.versions.get(key := (callee, tuple(shapes)))) is None:
            version = self.versions[key] = (
                self.clone_function(callee) if _has_dynamic_shape(op) else callee
            )
            self.active_functions.add(callee)
            self.specialize_function(version, shapes)
            self.active_functions.remove(callee)
        op.callee = SymbolRefAttr(version.sym_name)
        strip_operand_casts(op)
        for result, result_type in zip(tuple(op.results), version.function_type.outputs):
            if result.type != result_type:
                refine_value(result, get_static_shape(result_type))

    def inline_branch(self, op: scf.IfOp, taken: Block | None) -> None:
        """
        Replace `op` with its `taken` branch. The other branch may be invalid for these shapes.
        """
        if taken is not None:
            self.specialize_block(taken)
            for result, value in zip(op.results, _get_terminator(taken).operands):
                result.replace_all_uses_with(value)
            Rewriter.erase_op(_get_terminator(taken))
            Rewriter.inline_block(taken, InsertPoint.before(op))
        Rewriter.erase_op(op)

    def join_branches(self, op: Operation) -> None:
        if not _has_dynamic_shape(op):
            return
        yields = [_get_terminator(region.block) for region in op.regions]
        shapes = list(
            map(generalize_shapes, *(_get_refined_shapes(branch.operands) for branch in yields))
        )
        for branch in yields:
            _cast_trailing_operands(branch, shapes)
        _refine_values(op.results, shapes)

    def specialize_loop(self, op: scf.ForOp | scf.WhileOp) -> None:
        """
        Assume that carried values keep their initial shapes, and widen those to a fixed point.
        """
        assumed = _get_refined_shapes(op.iter_args if isinstance(op, scf.ForOp) else op.arguments)
        while True:
            clone = op.clone()
            Rewriter.insert_op(clone, InsertPoint.before(op))
            result_shapes = self.specialize_iteration(clone, assumed)
            back_edge = _get_terminator(clone.regions[-1].block)
            if (
                joined := list(
                    map(generalize_shapes, assumed, _get_refined_shapes(back_edge.operands))
                )
            ) == assumed:
                break
            Rewriter.erase_op(clone)
            assumed = joined
        _cast_trailing_operands(clone, assumed)
        _cast_trailing_operands(back_edge, assumed)
        Rewriter.replace_op(op, [], clone.results)
        _refine_values(clone.results, result_shapes)

    def specialize_iteration(
        self, op: scf.ForOp | scf.WhileOp, carried_shapes: list[Shape]
    ) -> list[Shape]:
        """Specialize the regions of `op` for `carried_shapes`, and return its result shapes."""
        entry_block = op.regions[0].block
        _refine_values(
            entry_block.args[len(entry_block.args) - len(carried_shapes) :], carried_shapes
        )
        self.specialize_block(entry_block)
        if isinstance(op, scf.ForOp):
            return carried_shapes
        strip_operand_casts(condition := _get_terminator(entry_block))
        result_shapes = [get_tensor_shape(value) for value in condition.operands[1:]]
        _refine_values(op.after_region.block.args, result_shapes)
        self.specialize_block(op.after_region.block)
        return result_shapes
