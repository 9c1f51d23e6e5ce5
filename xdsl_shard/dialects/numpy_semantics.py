"""Public traits that add support for an op of any dialect."""

from abc import ABC, abstractmethod
from typing import Any

from xdsl.ir import Operation
from xdsl.traits import OpTrait


class NumpySemantics(OpTrait, ABC):
    """Defines an op in NumPy, so that the reference interpreter and both backends can run it."""

    @abstractmethod
    def evaluate(self, op: Operation, *arrays: Any) -> tuple[Any, ...]:
        """
        Return the results of `op` from one array or scalar per operand, without modifying them.
        """
