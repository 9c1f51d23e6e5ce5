"""Native code generation for linalg ops and copies, specialized to static shapes and strides."""

from xdsl_shard.codegen.array_spec import ArraySpec, UnsupportedKernelError
from xdsl_shard.codegen.body import get_captured_arguments
from xdsl_shard.codegen.compiler import compile_copy_kernel, compile_fold_kernel, compile_op_kernel
from xdsl_shard.codegen.emitter import CACHE_LINE_BYTES
from xdsl_shard.codegen.kernel import Kernel, KernelSequence
from xdsl_shard.codegen.target import set_thread_count

__all__ = [
    "CACHE_LINE_BYTES",
    "ArraySpec",
    "Kernel",
    "KernelSequence",
    "UnsupportedKernelError",
    "compile_copy_kernel",
    "compile_fold_kernel",
    "compile_op_kernel",
    "get_captured_arguments",
    "set_thread_count",
]
