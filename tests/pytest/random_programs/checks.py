"""Runs a random case after each stage, and compares every device's shards with the reference."""

import warnings
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from mlir_opt import format_module
from xdsl.context import Context
from xdsl.interpreter import Interpreter

import xdsl_shard
from xdsl_shard.api.grids import set_grid_shape
from xdsl_shard.cost.estimate import estimate_cost
from xdsl_shard.dialects.functions import entry_function
from xdsl_shard.frontends.mlir import parse_module
from xdsl_shard.interpreters.shard import ShardFunctions
from xdsl_shard.layout import Grid, Layout, Span
from xdsl_shard.layout.boxes import get_box_shape, get_box_slices, intersect_boxes
from xdsl_shard.layout.integers import substitute_symbols
from xdsl_shard.reference import evaluate, register_reference
from xdsl_shard.runtime.simulator import Simulator
from xdsl_shard.transforms.annotate import apply_plan
from xdsl_shard.transforms.optimize import optimize
from xdsl_shard.transforms.partition import partition_module
from xdsl_shard.transforms.propagation import ShardingPropagationPass
from xdsl_shard.transforms.shard_to_mpi import ConvertShardToMPIPass
from xdsl_shard.transforms.simplify import ShardSimplifyPass

ROUNDING_TOLERANCES = {
    "f64": (1e-13, 1e-15),
    "f32": (1e-5, 1e-7),
    "f16": (2**-9, 1e-7),
    "bf16": (2**-6, 1e-7),
}
"""Relative and absolute tolerances for inexact values. All other values must match exactly."""


class StageFailure(Exception):
    """A failure in `stage`. Its `__cause__` is the original exception."""

    def __init__(self, stage):
        self.stage = stage

    def __str__(self):
        lines = str(self.__cause__).strip().splitlines() or [""]
        return f"{self.stage}: {type(self.__cause__).__name__}: {lines[0][:200]}"


@contextmanager
def wrap_failures(name):
    """
    Re-raise any exception as a `StageFailure` of stage `name`, and ignore replication warnings.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", xdsl_shard.ReplicationWarning)
            yield
    except Exception as error:
        vars(error).pop("__notes__", None)  # xDSL attaches the whole module.
        raise StageFailure(name) from error


def assert_matches(actual, expected, value_info):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), "wrong shape or type"
    if value_info.is_float:
        actual, expected = actual.astype(float), expected.astype(float)
    if value_info.is_inexact:
        element = value_info.element.removeprefix("complex<").removesuffix(">")
        relative, absolute = ROUNDING_TOLERANCES.get(element, (0, 0))
        matches = np.isclose(actual, expected, relative, absolute, equal_nan=True)
        if value_info.is_float and value_info.exact_zero_signs:
            matches &= (expected != 0) | (np.signbit(actual) == np.signbit(expected))
    elif value_info.is_float:
        matches = (actual == expected) & ~(
            value_info.exact_zero_signs & (np.signbit(actual) != np.signbit(expected))
        )
        matches |= np.isnan(actual) & np.isnan(expected)
    else:
        matches = actual == expected
    assert np.all(matches), f"wrong values\n{actual}\nexpected\n{expected}"


def assert_shards_match(shards, layout, expected, value_info, declared_spans):
    """Assert that cores, halos and replicas match `expected`. Out-of-bounds cells are ignored."""
    grid, replicas = layout.grid, {}
    assert layout.shape == expected.shape, "wrong global shape"
    for device_index, shard in shards.items():
        box = layout.box(device := grid.device(device_index))
        assert declared_spans is None or box == replace(layout, spans=declared_spans).box(device), (
            "wrong layout"
        )
        assert shard.shape == get_box_shape(box), f"wrong local shape\n{shard.shape} for {layout}"
        clipped_box = intersect_boxes(box, layout.global_box)
        actual = np.asarray(shard[get_box_slices(clipped_box, box)])
        assert_matches(
            actual, np.asarray(expected[get_box_slices(clipped_box, layout.global_box)]), value_info
        )
        assert replicas.setdefault(clipped_box, actual.tobytes()) == actual.tobytes(), (
            "replicas differ"
        )


def _extract_shard(array, layout, device):
    box = layout.box(layout.grid.device(device))
    clipped_box = intersect_boxes(box, layout.global_box)
    shard = np.full(get_box_shape(box), 0 if array.dtype.kind == "i" else 77, array.dtype)
    shard[get_box_slices(clipped_box, box)] = array[get_box_slices(clipped_box, layout.global_box)]
    return shard


class _PartitionedRunner:
    """Runs per-device IR on the reference implementations, with the layouts in `signature`."""

    def __init__(self, case, module, signature):
        self.case, self.module, self.signature = case, module, signature
        self.grid = Grid(case.grid)
        self.simulator = Simulator(self.grid)

    def resolve_layout(self, symbolic, shape, inputs, shards=None):
        """Return the concrete layout for `symbolic`, taking run-time bounds from `shards`."""

        def resolve_integer(integer):
            return int(substitute_symbols(integer, lambda argument: inputs[argument.index]))

        spans = []
        for dim, span in enumerate(symbolic.spans):
            if shards and span.has_dynamic_bounds and span.bounds:
                positions = range(self.grid.group_size(span.axes))
                peers = (self.grid.get_peer(self.grid.device(0), span.axes, p) for p in positions)
                sizes = [shards[self.grid.get_linear_index(peer)].shape[dim] for peer in peers]
                span = Span.from_offsets(span.axes, np.cumsum([0, *sizes]).tolist())
                assert sum(sizes) == shape[dim], "wrong global shape"
            spans.append(span.map_integers(resolve_integer))
        return Layout(self.grid, shape, tuple(spans))

    def check(self, inputs, expected):
        """Check each device's results against `expected`. Return argument info for `check_cost`."""
        devices, function = range(self.grid.size), entry_function(self.module)
        layouts = [
            x and self.resolve_layout(x, a.shape, inputs)
            for x, a in zip(self.signature.arguments, inputs)
        ]
        local_inputs = [
            [_extract_shard(a, x, d) if x else a for x, a in zip(layouts, inputs)] for d in devices
        ]

        register_reference(reference := Interpreter(self.module))
        shared_impls = reference._impls  # Registering them takes as long as a device's run.

        def run_device(device):
            interpreter = _BareInterpreter(self.module)
            interpreter._impls = replace(shared_impls, _impl_dict=dict(shared_impls._impl_dict))
            interpreter.register_implementations(ShardFunctions(self.simulator, device), True)
            return interpreter.call_op(function, tuple(local_inputs[device]))

        by_device = self.simulator.run(run_device)
        for index, (symbolic, value) in enumerate(zip(self.signature.results, expected)):
            shards = {device: np.asarray(by_device[device][index]) for device in devices}
            layout = self.resolve_layout(symbolic, value.shape, inputs, shards)
            assert_shards_match(
                shards, layout, value, self.case.results[index], self.case.declared_spans[index]
            )
        return [
            [arguments[index].shape for arguments in local_inputs]
            if x and x.shape
            else (a if type(a) is int else None)
            for index, (x, a) in enumerate(zip(layouts, inputs))
        ]

    def check_cost(self, argument_info):
        cost = estimate_cost(self.module, None, None, argument_info, self.grid)
        assert_cost_matches(cost, self.simulator.bytes_received)


class _BareInterpreter(Interpreter):
    def _run_op(self, op, inputs):
        """Run `op` without xDSL's handler, which prints the module into every exception."""
        functions, implementation = self._impls._impl_dict[type(op)]
        return implementation(functions, self, op, inputs)


def assert_cost_matches(cost, bytes_received):
    assert not cost.exact or cost.bytes_received == bytes_received, (
        f"wrong cost\nestimated {cost.bytes_received} bytes, received {bytes_received}"
    )


def _verify_module(module, reparse):
    module.verify()
    if reparse:
        for form, generic in (("custom", False), ("generic", True)):
            parsed = parse_module(format_module(module, generic))
            assert parsed.is_structurally_equivalent(module), f"{form} form does not round-trip"


def check_passes(case, reparse=False, observe=lambda stage, module: None):
    """Run the passes one by one, with dynamic sizes unspecialized, and check each one's output."""
    with wrap_failures("reference"):
        module, inputs = parse_module(case.text), case.generate_inputs(0)
        _verify_module(module, reparse)
        expected = evaluate(module, inputs)
    with wrap_failures("propagation"):
        if case.plan:
            apply_plan(module, case.plan, entry_function(module))
        ShardingPropagationPass(case.traversal).apply(Context(), module)
        observe("propagation", module)
        _verify_module(module, reparse)
        for actual, value, value_info in zip(evaluate(module, inputs), expected, case.results):
            assert_matches(actual, value, value_info)
    with wrap_failures("partition"):
        signature = partition_module(module).signatures.get("main")
        observe("partition", module)
        _verify_module(module, reparse)
        if signature is None:
            return  # Only dead values were annotated.
        devices = _PartitionedRunner(case, module, signature)
        devices.check(inputs, expected)
    with wrap_failures("optimize"):
        ShardSimplifyPass().apply(Context(), module)
        optimize(module)
        observe("optimize", module)
        _verify_module(module, reparse)
        argument_info = devices.check(inputs, expected)
    with wrap_failures("cost"):
        devices.check_cost(argument_info)
    if reparse:
        with wrap_failures("lowering"):
            set_grid_shape(module, case.grid)
            ConvertShardToMPIPass().apply(Context(), module)
            observe("lowering", module)
            _verify_module(module, reparse)


def _get_shard_bytes(arrays):
    return [shard.tobytes() for array in arrays for shard in array.shards.values()]


def check_program(case, comm=None):
    """
    Compile `case` to native kernels and check three calls, the last of which repeats the first.

    Results are compared after all communication, so that a mismatch cannot block other ranks.
    """
    with wrap_failures("reference"):
        module, inputs = parse_module(case.text), [case.generate_inputs(0), case.generate_inputs(1)]
        expected = [evaluate(module, call_inputs) for call_inputs in inputs]
    with wrap_failures("compile"):
        program = xdsl_shard.compile(module, case.plan, comm, grid=case.grid)
    with wrap_failures("run"):
        calls = []
        for call_inputs in (*inputs, inputs[0]):
            arguments = program.distribute(*call_inputs)
            argument_bytes = _get_shard_bytes(arguments)
            results = program(*arguments)
            calls.append((arguments, argument_bytes, results, _get_shard_bytes(results)))
        gathered_results = [
            {"shards": result.all_shards(), "global": result.gather()} for result in results
        ]
    with wrap_failures("results"):
        for (arguments, argument_bytes, results, result_bytes), values in zip(calls, expected):
            assert _get_shard_bytes(arguments) == argument_bytes, "a call changed its arguments"
            assert _get_shard_bytes(results) == result_bytes, "a call changed an earlier result"
            for result, *expectations in zip(
                results, values, case.results, case.declared_spans, strict=True
            ):
                assert_shards_match(result.shards, result.layout, *expectations)
        assert calls[0][-1] == calls[-1][-1], "a repeated call returned different bits"
        for result, gathered, value, value_info in zip(
            calls[-1][2], gathered_results, expected[0], case.results
        ):
            assert_shards_match(gathered["shards"], result.layout, value, value_info, None)
            assert_matches(gathered["global"], value, value_info)
    if comm is None:
        with wrap_failures("cost"):
            assert_cost_matches(program.cost(*inputs[0]), program.bytes_received)
