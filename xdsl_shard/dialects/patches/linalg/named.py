"""linalg's named ops: a base class for each family, and an op for each entry in `table`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Self, cast

from xdsl.dialects.builtin import (
    AffineMapAttr,
    ArrayAttr,
    DenseIntElementsAttr,
    DenseIntOrFPElementsAttr,
    ShapedType,
    VectorType,
    i64,
)
from xdsl.dialects.linalg import Linalg
from xdsl.dialects.linalg.abstract_ops import NamedOperation
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.ir import Attribute, Region, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineExpr, AffineMap
from xdsl.irdl import IRDLOperation, irdl_op_definition, opt_prop_def, prop_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from xdsl_shard.dialects.patches._patching import redefine_op
from xdsl_shard.dialects.patches.linalg import base, bodies, einsums
from xdsl_shard.dialects.patches.linalg.attributes import ElementwiseKindAttr, TypeFn, TypeFnAttr

_Properties = Mapping[str, Attribute]
_NO_PROPERTIES: _Properties = {}
_CAST_UNSIGNED = TypeFnAttr(TypeFn.CAST_UNSIGNED)


class NamedOp(base.StructuredOp, NamedOperation, ABC):
    """An op whose body and indexing maps are determined by its name and properties."""

    def __init__(
        self,
        inputs: Sequence[SSAValue],
        outputs: Sequence[SSAValue] = (),
        res: Sequence[Attribute] | None = None,
        attributes: Mapping[str, Attribute] | None = None,
        **properties: Attribute,
    ):
        attributes = dict(attributes or {})
        for name in self.get_irdl_definition().properties:
            if name in attributes:
                properties[name] = attributes.pop(name)
        properties.pop("operandSegmentSizes", None)
        inputs, outputs = [*map(SSAValue.get, inputs)], [*map(SSAValue.get, outputs)]
        IRDLOperation.__init__(
            self,
            operands=[inputs, outputs],
            result_types=[base.infer_result_types(outputs) if res is None else res],
            properties=properties,
            attributes=attributes,
            regions=[self.get_hidden_region(inputs, outputs, properties)],
        )

    def __post_init__(self) -> None:
        # Drop MLIR's cached maps: MLIR does not revalidate them, and a rewrite can make them stale.
        self.attributes.pop("linalg.memoized_indexing_maps", None)
        self.properties.pop("linalg.memoized_indexing_maps", None)
        super().__post_init__()

    @classmethod
    def get_short_name(cls) -> str:
        return cls.name.removeprefix("linalg.")

    @classmethod
    @abstractmethod
    def get_input_count(cls, properties: _Properties) -> int: ...

    @classmethod
    @abstractmethod
    def emit_element(
        cls, inputs: Sequence[SSAValue], output: SSAValue, properties: _Properties
    ) -> SSAValue:
        """Emit the ops that compute the new value of an output element, and return that value."""

    @classmethod
    def _verify_operand_counts(
        cls, input_count: int, output_count: int, properties: _Properties
    ) -> None:
        if (input_count, output_count) != (expected := cls.get_input_count(properties), 1):
            raise VerifyException(
                f"expected {expected} input(s) and 1 output, "
                f"but found {input_count} and {output_count}"
            )

    @classmethod
    def get_hidden_region(
        cls,
        inputs: Sequence[SSAValue],
        outputs: Sequence[SSAValue],
        properties: _Properties = _NO_PROPERTIES,
    ) -> Region:
        cls._verify_operand_counts(len(inputs), len(outputs), properties)
        return bodies.build_body(
            (*inputs, *outputs), lambda *args: [cls.emit_element(args[:-1], args[-1], properties)]
        )

    def rebuild_body(self) -> None:
        old_block = self.body.block
        self.get_hidden_region(self.inputs, self.outputs, self.properties).move_blocks(self.body)
        self.body.erase_block(old_block)

    def get_default_indexing_maps(self) -> Sequence[AffineMap]:
        return [attribute.data for attribute in self.get_indexing_maps()]

    def get_iterator_types(self) -> ArrayAttr[IteratorTypeAttr]:
        output = self.get_indexing_maps().data[-1].data
        return base.build_iterator_types(output.num_dims, output.unused_dims())

    def verify_(self) -> None:
        self._verify_operand_counts(len(self.inputs), len(self.outputs), self.properties)
        super().verify_()

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        attributes: dict[str, Attribute] = {}
        for keyword in ("kind", "indexing_maps"):
            if parser.parse_optional_keyword(keyword):
                parser.parse_punctuation("=")
                attributes[keyword] = parser.parse_attribute()
        attributes |= parser.parse_optional_attr_dict()
        inputs, outputs = base.parse_operands(parser, "ins"), base.parse_operands(parser, "outs")
        attributes |= base.parse_extra_attributes(parser) | parser.parse_optional_attr_dict()
        result_types = base.parse_result_types(parser)
        try:
            return cls(inputs, outputs, result_types, attributes)
        except VerifyException as error:
            parser.raise_error(f"{cls.name}: {error}", start)

    def print(self, printer: Printer) -> None:
        attributes = self.properties | self.attributes
        del attributes["operandSegmentSizes"]
        if (kind := attributes.pop("kind", None)) is not None:
            printer.print_string(" kind=")
            printer.print_attribute(kind)
        maps = attributes.pop("indexing_maps", None)
        if maps is not None and maps != self.get_implied_maps():
            printer.print_string(" indexing_maps = ")
            printer.print_attribute(maps)
        printer.print_op_attributes(dict(sorted(attributes.items())))
        base.print_operands(printer, "ins", self.inputs)
        base.print_operands(printer, "outs", self.outputs)
        base.print_result_types(printer, self.result_types)

    @abstractmethod
    def get_implied_maps(self) -> ArrayAttr[AffineMapAttr] | None:
        """Return the indexing maps that apply if the op has no `indexing_maps` property."""

    def get_indexing_maps(self) -> ArrayAttr[AffineMapAttr]:
        return self.properties.get("indexing_maps") or self.get_implied_maps()  # pyright: ignore[reportReturnType]


class _NamedElementwise(NamedOp):
    @classmethod
    def get_scalar_function(cls, properties: _Properties) -> str:
        return einsums.FUNCTION_ALIASES.get(cls.get_short_name(), cls.get_short_name())

    @classmethod
    def get_input_count(cls, properties: _Properties) -> int:
        return bodies.get_arity(cls.get_scalar_function(properties))

    @classmethod
    def emit_element(cls, inputs: Sequence[SSAValue], output: SSAValue, properties: _Properties):
        return bodies.emit_scalar_function(cls.get_scalar_function(properties), *inputs)

    def get_implied_maps(self) -> ArrayAttr[AffineMapAttr]:
        loops = tuple(range(len(base.get_value_shape(self.operands[-1]))))
        indices = (loops if base.get_value_shape(operand) else () for operand in self.operands)
        return base.build_projection_maps(len(loops), *indices)


class _GenericElementwise(_NamedElementwise):
    kind = prop_def(ElementwiseKindAttr)
    indexing_maps = opt_prop_def(ArrayAttr[AffineMapAttr])

    @classmethod
    def get_scalar_function(cls, properties: _Properties) -> str:
        if not isinstance(kind := properties.get("kind"), ElementwiseKindAttr):
            raise VerifyException("expected kind = #linalg.elementwise_kind<...>")
        return str(kind.data)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.operands:  # MLIR's generic form requires `indexing_maps`.
            self.properties.setdefault("indexing_maps", self.get_implied_maps())


class _Fill(_NamedElementwise):
    @classmethod
    def emit_element(cls, inputs: Sequence[SSAValue], output: SSAValue, properties: _Properties):
        return bodies.emit_cast(inputs[0], output.type, properties.get("cast") == _CAST_UNSIGNED)

    def verify_(self) -> None:
        super().verify_()
        if self.get_short_name() == "fill" and isinstance(self.inputs[0].type, ShapedType):
            raise VerifyException(f"expected a scalar input, but found {self.inputs[0].type}")


class _Copy(_Fill):
    cast = opt_prop_def(TypeFnAttr)


class _RandomFill(_NamedElementwise):
    @classmethod
    def get_input_count(cls, properties: _Properties) -> int:
        return 3

    @classmethod
    def emit_element(cls, inputs: Sequence[SSAValue], output: SSAValue, properties: _Properties):
        low, high, seed = inputs
        return bodies.emit_random_number(low, high, seed, output.type)

    def get_implied_maps(self) -> ArrayAttr[AffineMapAttr]:
        return base.build_projection_maps(2, (), (), (), (0, 1))


def _get_spatial_letters(name: str) -> str:
    """Return the einsum letters of the spatial loops of op `name`, a subsequence of "dhw"."""
    return "".join(letter for letter in "dhw" if letter.upper() in einsums.EINSUMS[name])


@cache
def _build_einsum_maps(
    name: str, strides: tuple[int, ...] = (), dilations: tuple[int, ...] = ()
) -> ArrayAttr[AffineMapAttr]:
    loops, operands = einsums.EINSUMS[name].replace("->", ",").split(":")
    loop_exprs: dict[str, AffineExpr] = {letter: AffineDimExpr(i) for i, letter in enumerate(loops)}
    window_exprs = loop_exprs.copy()
    for axis, letter in enumerate(_get_spatial_letters(name)):
        position, offset = loop_exprs[letter], loop_exprs[letter.upper()]
        if strides and strides[axis] != 1:
            position = position * strides[axis]
        if dilations and dilations[axis] != 1:
            offset = offset * dilations[axis]
        window_exprs[letter] = position + offset
    first, *other_operands = operands.split(",")
    results = [[window_exprs[letter] for letter in first]]
    results += [[loop_exprs[letter] for letter in operand] for operand in other_operands]
    return ArrayAttr(AffineMapAttr(AffineMap(len(loops), 0, tuple(row))) for row in results)


class _Contraction(NamedOp):
    @classmethod
    def get_input_count(cls, properties: _Properties) -> int:
        return einsums.EINSUMS[cls.get_short_name()].count(",") + 1

    @classmethod
    def emit_element(cls, inputs: Sequence[SSAValue], output: SSAValue, properties: _Properties):
        return bodies.emit_multiply_add(inputs, output, properties.get("cast") == _CAST_UNSIGNED)

    def get_implied_maps(self) -> ArrayAttr[AffineMapAttr] | None:
        return _build_einsum_maps(self.get_short_name())


class _MappedContraction(_Contraction):
    """A contraction that has an `indexing_maps` property: `linalg.contract` and the matmuls."""

    indexing_maps = prop_def(ArrayAttr[AffineMapAttr])
    cast = opt_prop_def(TypeFnAttr)

    @classmethod
    def get_input_count(cls, properties: _Properties) -> int:
        return 2

    def get_implied_maps(self) -> ArrayAttr[AffineMapAttr] | None:
        return (
            _build_einsum_maps(name) if (name := self.get_short_name()) in einsums.MATMULS else None
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (maps := self.get_implied_maps()) is not None:
            self.properties.setdefault("indexing_maps", maps)


class _Convolution(_Contraction):
    """Each op adds the properties `strides` and `dilations`, whose defaults depend on its rank."""

    def _get_window_steps(self, name: str) -> tuple[int, ...]:
        """Return the validated values of the property `name`: `strides` or `dilations`."""
        steps = tuple(getattr(self, name).get_values())
        rank = len(_get_spatial_letters(self.get_short_name()))
        if len(steps) != rank or min(steps) < 1:
            raise VerifyException(f"expected {rank} positive {name}, but found {list(steps)}")
        return steps

    def get_implied_maps(self) -> ArrayAttr[AffineMapAttr]:
        return _build_einsum_maps(
            self.get_short_name(),
            self._get_window_steps("strides"),
            self._get_window_steps("dilations"),
        )


class _Pooling(_Convolution):
    @classmethod
    def emit_element(cls, inputs: Sequence[SSAValue], output: SSAValue, properties: _Properties):
        kind = cls.name.split("_", 2)[2]
        element = bodies.emit_cast(inputs[0], output.type, kind.endswith("unsigned"))
        return bodies.emit_scalar_function(
            einsums.FUNCTION_ALIASES.get(kind, kind), output, element
        )


@cache
def _build_ones_attr(count: int) -> DenseIntElementsAttr:
    return DenseIntOrFPElementsAttr.from_list(VectorType(i64, [count]), [1])  # pyright: ignore[reportReturnType]


_UPSTREAM_OPS = {op.name: op for op in Linalg.operations if issubclass(op, IRDLOperation)}


def _define_named_op(short_name: str, family: type[NamedOp]) -> type[NamedOp]:
    name = f"linalg.{short_name}"
    fields: dict[str, object] = {"name": name, "__module__": __name__}
    if issubclass(family, _Convolution):
        ones = _build_ones_attr(len(_get_spatial_letters(short_name)))
        for property_name in ("strides", "dilations"):
            fields[property_name] = opt_prop_def(DenseIntOrFPElementsAttr, default_value=ones)
    class_name = f"{short_name.title().replace('_', '')}Op"
    definition = cast(type[NamedOp], type(class_name, (family,), fields))
    return (
        redefine_op(_UPSTREAM_OPS[name])(definition)
        if name in _UPSTREAM_OPS
        else irdl_op_definition(definition)
    )


NAMED_OPS: dict[str, type[NamedOp]] = {
    f"linalg.{name}": _define_named_op(name, family)
    for family, names in (
        (_NamedElementwise, einsums.ELEMENTWISE),
        (_GenericElementwise, ["elementwise"]),
        (_Fill, ["fill"]),
        (_Copy, ["copy"]),
        (_RandomFill, ["fill_rng_2d"]),
        (_Contraction, einsums.CONTRACTIONS | einsums.UNSTRIDED_CONVOLUTIONS),
        (_MappedContraction, [*einsums.MATMULS, "contract"]),
        (_Convolution, einsums.CONVOLUTIONS),
        (_Pooling, einsums.POOLINGS),
    )
    for name in names
}
