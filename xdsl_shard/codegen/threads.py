"""Link the stages of a kernel, each of which may run on several threads."""

from collections.abc import Sequence

from xdsl_shard.codegen.emitter import LlvmEmitter, LlvmValue, make_constant
from xdsl_shard.codegen.llvm_backend import NativeFunction
from xdsl_shard.codegen.target import get_target


def choose_thread_count(work: int, max_thread_count: int) -> int:
    return max(1, min(max_thread_count, work // get_target().work_per_thread))


# A task is {pointers, thread index, handle, code}. If pthread_create fails, the caller runs it.
_THREAD_ENTRY_TEMPLATE = """
define internal ptr @SELF.start{stage}(ptr %task) nounwind {{
  %pointers = load ptr, ptr %task
  %number_slot = getelementptr i64, ptr %task, i64 1
  %code_slot = getelementptr i64, ptr %task, i64 3
  %number = load i64, ptr %number_slot
  %code = call i32 @SELF.stage{stage}(ptr %pointers, i64 %number)
  store i32 %code, ptr %code_slot
  ret ptr null
}}
"""


def _emit_fork_join(e: LlvmEmitter, stage_index: int, thread_count: int) -> LlvmValue:
    """
    Emit code that runs a stage on `thread_count` threads. Return the first nonzero error code.
    """
    thread_entry, null = LlvmValue(f"@SELF.start{stage_index}", "ptr"), LlvmValue("null", "ptr")
    tasks = e.emit_alloca("i64", count=4 * thread_count)
    with e.emit_loop(thread_count) as thread_index:
        task = e.offset_pointer(tasks, thread_index, "[4 x i64]")
        handle = e.offset_pointer(task, 2, "i64")
        e.emit_store(task, LlvmValue("%pointers", "ptr"))
        e.emit_store(e.offset_pointer(task, 1, "i64"), thread_index)
        status = e.create_variable(make_constant(1, "i32"))
        with e.emit_if(e.emit_compare("ne", thread_index, thread_count - 1)):
            status.store_value(
                e.call_function("pthread_create", "i32", handle, null, thread_entry, task)
            )
        with e.emit_if(e.emit_compare("ne", status.load_value(), 0)):
            e.emit_store(handle, make_constant(0, "i64"))
            e.emit_value(f"call {thread_entry}({task})", "ptr")
    code = e.create_variable(make_constant(0, "i32"))
    with e.emit_loop(thread_count) as thread_index:
        task = e.offset_pointer(tasks, thread_index, "[4 x i64]")
        handle = e.emit_load(e.offset_pointer(task, 2, "i64"), "i64")
        with e.emit_if(e.emit_compare("ne", handle, 0)):
            e.call_function("pthread_join", "i32", handle, null)
        with e.emit_if(e.emit_compare("eq", code.load_value(), 0)):
            code.store_value(e.emit_load(e.offset_pointer(task, 3, "i64"), "i32"))
    return code.load_value()


def format_function(name: str, parameters: Sequence[LlvmValue], body: LlvmEmitter) -> str:
    # Without this attribute LLVM splits AVX-512 vectors in two on some processors.
    attributes = f'nounwind "min-legal-vector-width"="{8 * get_target().cpu.vector_bytes}"'
    header = f"i32 {name}({', '.join(map(str, parameters))})"
    return f"define {header} {attributes} {{\n{body.format_body()}\n}}"


def link_stages(stages: Sequence[LlvmEmitter], optimize: bool) -> NativeFunction:
    """Return a function that runs `stages` in order, and stops at the first that fails."""
    pointers, thread_index = LlvmValue("%pointers", "ptr"), LlvmValue("%thread", "i64")
    definitions: list[str] = []
    if len(stages) == 1 and stages[0].thread_count == 1:
        entry = stages[0]
    else:
        entry = LlvmEmitter()
        for stage_index, stage in enumerate(stages):
            entry.declarations |= stage.declarations
            definitions.append(
                format_function(f"@SELF.stage{stage_index}", (pointers, thread_index), stage)
            )
            if stage.thread_count > 1:
                definitions.append(_THREAD_ENTRY_TEMPLATE.format(stage=stage_index))
                code = _emit_fork_join(entry, stage_index, stage.thread_count)
            else:
                code = entry.emit_value(
                    f"call i32 @SELF.stage{stage_index}({pointers}, i64 0)", "i32"
                )
            entry.emit_return_if(entry.emit_compare("ne", code, 0), code.text)
    definitions.append(format_function("@SELF", (pointers,), entry))
    return NativeFunction("\n".join(definitions), entry.declarations, optimize)
