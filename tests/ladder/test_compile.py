"""Rung 2: NVRTC builds what the launcher builds, into code that suits a GPU."""

import re

import pytest

from gpusampler.backends import cuda, signatures
from tests.ladder import nvrtc

NAMES = sorted(signatures.NAMES.values())
REGISTERS_A_BLOCK = 65536
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])]


def test_every_kernel_builds_without_a_warning(architecture):
    build = nvrtc.build(architecture)
    assert sorted(build.entries()) == NAMES
    assert build.cubin.startswith(b"\x7fELF")
    assert "warning" not in build.log.lower()


def test_no_kernel_spills_or_needs_more_registers_than_a_block_has(architecture):
    pattern = (
        r"properties for gpusampler_(\w+)\n.*?(\d+) bytes stack.* (\d+) bytes spill st.*\n.*Used (\d+) reg"
    )
    found = {name: list(map(int, rest)) for name, *rest in re.findall(pattern, nvrtc.build(architecture).log)}
    assert sorted(found) == NAMES
    assert [name for name, (stack, spilled, _) in found.items() if stack or spilled] == []
    assert max(registers for _, _, registers in found.values()) * cuda.BLOCK <= REGISTERS_A_BLOCK


@pytest.mark.parametrize(
    "pattern",
    [
        pytest.param(r"\.local\b", id="local memory"),
        pytest.param(r"\b(div|rem)\.[su]64", id="64-bit integer division"),
        pytest.param(r"\bcall\b", id="a call, which could hide the others"),
        pytest.param(r"\.f32\b", id="float32, which CuPy flushes to zero"),
        pytest.param(
            r"\b(fma|mad)\.\S*f64|\b(add|sub|mul)\.f64", id="rounding that the host would not match"
        ),
        pytest.param(r"\b(bar|barrier|shfl|vote)\.|\.shared\b", id="teamwork that rung 4 cannot model"),
    ],
)
def test_no_kernel_uses(architecture, pattern):
    assert [
        name for name, ptx in nvrtc.build(architecture).entries().items() if re.search(pattern, ptx)
    ] == []


def test_threads_that_share_a_slot_use_atomics(architecture):
    """Rung 4 runs one thread at a time, so it would not miss them."""
    entries = nvrtc.build(architecture).entries()
    for name, operation in [("histogram", "add"), ("claim_leaves", "add"), ("claim_leaves", "max")]:
        assert re.search(rf"\b(atom|red)\.\S*{operation}\.u64", entries[name]), name
    for name, bits in [("record_update", 64), ("apply_update", 32)]:
        assert re.search(rf"\b(atom|red)\.\S*max\.u{bits}", entries[name]), name
    assert re.search(
        r"(membar|fence)\..*atom\.\S*inc\.u32.*(membar|fence)\.", entries["sum_level"], re.DOTALL
    )
    # The last thread to arrive reads what the others wrote, which the read-only cache may not show.
    assert not re.search(r"\bld\.\S*\bnc\b", entries["sum_level"])
