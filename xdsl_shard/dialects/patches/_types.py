"""A replacement for xDSL's `get_element_type_or_self`, which treats `complex` as a container."""

from xdsl.dialects.builtin import ComplexType, ContainerType
from xdsl.ir import Attribute


def get_element_type(type: Attribute) -> Attribute:
    """Return the element type of a tensor, memref or vector, or `type` itself for a scalar."""
    if isinstance(type, ContainerType) and not isinstance(type, ComplexType):
        return type.get_element_type()
    return type
