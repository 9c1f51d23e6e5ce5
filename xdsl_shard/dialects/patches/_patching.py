"""
Helpers that patch upstream ops and dialects.

xDSL's classes are modified in place, not replaced. An op therefore has the same class whether it is
parsed or built by a script, and xDSL's own passes and interpreters still recognize it.
"""

from collections.abc import Callable, Iterable
from typing import cast

from xdsl.ir import Attribute, Dialect, Operation
from xdsl.irdl import BaseAttr, IRDLOperation, OptPropertyDef, irdl_op_definition
from xdsl.irdl.declarative_assembly_format import FormatProgram
from xdsl.pattern_rewriter import RewritePattern
from xdsl.traits import HasCanonicalizationPatternsTrait


def redefine_op[OpT: IRDLOperation](
    upstream: type[IRDLOperation],
) -> Callable[[type[OpT]], type[OpT]]:
    """
    Like `irdl_op_definition`, but make the decorated class the definition of `upstream`.

    The decorator returns `upstream`, which keeps its name, its traits and, unless the decorated
    class defines one, its constructor.
    """

    def decorate(definition: type[OpT]) -> type[OpT]:
        for key in list(vars(upstream)):
            if key not in ("name", "traits", "_abc_impl") and not key.startswith("__"):
                delattr(upstream, key)
        if definition.__init__ is not IRDLOperation.__init__ and "__init__" in vars(upstream):
            del upstream.__init__
        upstream.__annotations__ = {}
        upstream.__bases__ = (definition, *upstream.__bases__)
        return cast(type[OpT], irdl_op_definition(upstream))

    return decorate


def extend_dialect(
    upstream: Dialect,
    operations: Iterable[type[Operation]] = (),
    attributes: Iterable[type[Attribute]] = (),
) -> Dialect:
    """Return a copy of the dialect `upstream` with `operations` and `attributes` added."""
    return Dialect(
        upstream.name,
        list(dict.fromkeys((*upstream.operations, *operations))),
        [*upstream.attributes, *attributes],
        upstream._interfaces,
    )


def add_canonicalization_pattern(pattern: RewritePattern, *op_types: type[Operation]) -> None:
    """Add `pattern` to the canonicalization patterns of each of `op_types`."""

    class PatternTrait(HasCanonicalizationPatternsTrait):
        @classmethod
        def get_canonicalization_patterns(cls) -> tuple[RewritePattern, ...]:
            return (pattern,)

    for op_type in op_types:
        op_type.traits.add_trait(PatternTrait())


def override_verifier[OpT: IRDLOperation](
    op_type: type[OpT],
) -> Callable[[Callable[[OpT], None]], Callable[[OpT], None]]:
    """Return a decorator that replaces the custom `verify_` of `op_type` with its function."""

    def decorate(verifier: Callable[[OpT], None]) -> Callable[[OpT], None]:
        def verify_(self: OpT) -> None:
            self.get_irdl_definition().verify(self)
            verifier(self)

        op_type.verify_ = verify_  # pyright: ignore[reportAttributeAccessIssue]
        return verifier

    return decorate


def set_parse_format(op_type: type[IRDLOperation], assembly_format: str) -> None:
    """
    Make `op_type` parse `assembly_format`, MLIR's custom form. It still prints in generic form.
    """
    program = FormatProgram.from_str(assembly_format, op_type.get_irdl_definition())
    op_type.parse = staticmethod(lambda parser: program.parse(parser, op_type))  # pyright: ignore[reportAttributeAccessIssue]


def add_optional_property(
    op_type: type[IRDLOperation], name: str, attribute_type: type[Attribute]
) -> None:
    """Allow the property `name` on an upstream op, which keeps its methods and traits."""
    definition = op_type.get_irdl_definition()
    definition.properties[name] = OptPropertyDef(BaseAttr(attribute_type))
    definition.accessor_names[name] = (name, "property")


def set_assembly_format(op_type: type[IRDLOperation], assembly_format: str) -> None:
    """Replace the custom syntax of an upstream op, for parsing and for printing."""
    program = FormatProgram.from_str(assembly_format, op_type.get_irdl_definition())
    op_type.parse = staticmethod(lambda parser: program.parse(parser, op_type))  # pyright: ignore[reportAttributeAccessIssue]
    op_type.print = lambda self, printer: program.print(printer, self)
