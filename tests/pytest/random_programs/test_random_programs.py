"""A fast subset of what `campaign.py` runs."""

import os
import re
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from mlir_opt import format_module, requires_mlir, run_mlir_opt
from random_programs import planted
from random_programs.campaign import batch_seeds, check_case, generate_case, run_seeds
from random_programs.checks import check_passes
from random_programs.generator import FAMILIES, ProgramGenerator


@pytest.mark.parametrize("seed", range(40))
def test_every_stage_matches_reference(seed):
    check_case(generate_case(seed), seed, reparse=seed % 4 == 1)


@settings(
    max_examples=8,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate, Phase.shrink],
)
@given(st.randoms(note_method_calls=False))
def test_hypothesis_generated_programs_match_reference(random):
    check_passes(ProgramGenerator(random).generate_case())


def test_generator_covers_every_family():
    covered = {name for seed in range(500) for name in generate_case(seed).families}
    assert covered == {family.__name__ for family in FAMILIES}


@pytest.mark.slow
def test_generator_covers_every_supported_op():
    page = (Path(__file__).parents[3] / "docs/reference/ops.md").read_text(encoding="utf-8")
    lists = re.findall(r"\*\*(\w+):\*\*(.*(?:\n  .*)*)", page)
    supported = {f"{dialect}.{op}" for dialect, ops in lists for op in re.findall(r"`(\w+)`", ops)}
    covered = {
        op for seed in range(12_000) for op in re.findall(r"\w+\.\w+", generate_case(seed).text)
    }
    assert len(supported) > 300
    assert supported <= covered


@pytest.mark.parametrize(
    "ranks", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 4, 6))]
)
def test_random_programs_match_reference_on_mpi(ranks):
    seeds = next(
        seeds for seeds, size in batch_seeds(range(200), mpi=True, batch_size=6) if size == ranks
    )
    assert run_seeds(seeds, ranks) == dict.fromkeys(seeds, "")


def compute_ir_digests(seeds):
    for seed in seeds:
        digest = sha256()
        check_passes(
            generate_case(seed), True, lambda _, module, d=digest: d.update(str(module).encode())
        )
        yield digest.hexdigest()


def test_ir_is_independent_of_hash_seed():
    script = f"from random_programs.{Path(__file__).stem} import compute_ir_digests as f; print(*f(range(4)))"
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=300)
    assert output.decode().split() == list(compute_ir_digests(range(4)))


@requires_mlir
def test_mlir_accepts_partitioned_programs():
    texts = []

    def collect_text(stage, module):
        text = format_module(module)
        if stage == "partition" and "shard.redistribute" not in text and "tm_tensor" not in text:
            texts.append(text)

    for seed in range(8):
        check_passes(generate_case(seed), observe=collect_text)
    run_mlir_opt("\n// -----\n".join(texts), "--split-input-file")


@pytest.mark.parametrize("name", planted.FAULTS)
def test_injected_fault_applies_to_current_source(name):
    assert planted.compile_faulty_code(name) != planted.get_target_function(name).__code__


@pytest.mark.slow
def test_injected_faults_are_detected():
    subprocess.run([sys.executable, planted.__file__], check=True)
