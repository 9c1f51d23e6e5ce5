"""Compile LLVM IR text to machine code for the host CPU. llvmlite is imported on first use."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import count
from threading import Lock
from types import ModuleType
from typing import TYPE_CHECKING

lazy import llvmlite.binding as llvm

if TYPE_CHECKING:
    from llvmlite.binding import LLJIT, TargetMachine


@cache
def _initialize_llvm() -> ModuleType:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@dataclass(frozen=True)
class HostCpu:
    name: str
    features: str
    vector_bytes: int
    vector_register_count: int
    has_f16_conversion: bool


@cache
def get_host_cpu() -> HostCpu:
    llvm = _initialize_llvm()
    name = llvm.get_host_cpu_name()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        features = llvm.FeatureMap()
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return HostCpu(name, features.flatten(), 16, 32, True)
    if features.get("avx512f"):
        return HostCpu(name, features.flatten(), 64, 32, True)
    vector_bytes = 32 if features.get("avx") else 16
    return HostCpu(name, features.flatten(), vector_bytes, 16, bool(features.get("f16c")))


@cache
def _get_target_machine(optimize: bool) -> TargetMachine:
    target = _initialize_llvm().Target.from_triple(_initialize_llvm().get_process_triple())
    optimization_level = 2 if optimize else 0
    return target.create_target_machine(
        get_host_cpu().name, get_host_cpu().features, optimization_level, "pic", "small"
    )


@cache
def _get_linker() -> LLJIT:
    # JITLink allocates code near its constants, as the small code model requires.
    return _initialize_llvm().create_lljit_compiler(use_jit_link=True)


class NativeFunction:
    """
    A function that is compiled on the first access to `address`. All functions pending at that time
    are compiled in one batch, to amortize LLVM's fixed costs. In `source` the function is named
    `@SELF`. The machine code is freed with the last function of its batch.
    """

    _id_counter = count()

    def __init__(self, source: str, declarations: Iterable[str] = (), optimize: bool = True):
        self.name = f"xdsl_shard_{next(self._id_counter)}"
        self.source = source.replace("@SELF", f"@{self.name}")
        self.declarations = tuple(declarations)
        self.optimize = optimize
        self._address = 0
        self._library: object = None
        with _lock:
            _pending_functions[optimize].append(self)

    @property
    def address(self) -> int:
        if not self._address:
            with _lock:
                if not self._address:
                    self._compile_pending()
        return self._address

    def _compile_pending(self) -> None:
        functions = list(dict.fromkeys([self, *_pending_functions[self.optimize]]))
        _pending_functions[self.optimize].clear()
        machine_code = _get_target_machine(self.optimize).emit_object(_build_module(functions))
        builder = (
            _initialize_llvm()
            .JITLibraryBuilder()
            .add_object_img(machine_code)
            .add_current_process()
        )
        for function in functions:
            builder.export_symbol(function.name)
        library = builder.link(_get_linker(), self.name)
        for function in functions:
            function._address, function._library = library[function.name], library


_lock = Lock()
_pending_functions: dict[bool, list[NativeFunction]] = {False: [], True: []}


def _build_module(functions: list[NativeFunction]):
    llvm = _initialize_llvm()
    optimize = functions[0].optimize
    machine = _get_target_machine(optimize)
    declarations = dict.fromkeys(line for f in functions for line in f.declarations)
    lines = [
        f'target triple = "{machine.triple}"',
        f'target datalayout = "{machine.target_data}"',
        *declarations,
        *(function.source for function in functions),
    ]
    module = llvm.parse_assembly("\n".join(lines))
    module.verify()
    if optimize:
        # The IR is already vectorized and hoisted, so SROA and constant propagation suffice.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_sccp_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
    return module
