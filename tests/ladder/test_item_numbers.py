"""Rung 4, for launches too large to run in full: an item's number keeps all its 64 bits."""

import shutil
import subprocess

import pytest

from gpusampler.backends import cuda, sources
from tests.ladder.standin.cupy import COMPILER

pytestmark = pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")

PROBE = """
extern "C" int printf(const char*, ...);
extern "C" void exit(int);
struct Probe {
  template <int L> void run(u64 first, int) const {
    static int calls = 0;
    if (++calls > 9999) exit(0);  // a number that wraps around never reaches the count
    printf("%llu ", first);
  }
};
WRAP(probe, Probe)
int main() {
  blockDim.x = BLOCK, gridDim.x = BLOCKS, threadIdx.x = BLOCK - 1, blockIdx.x = BLOCKS - 1;
  gpusampler_probe(Probe(), COUNT);
}
"""


@pytest.mark.parametrize(("blocks", "count"), [(cuda.MAX_BLOCKS, 2**33 + 5), (2**31 - 1, 2**42)])
def test_the_last_thread_of_a_grid_visits_its_items_beyond_2_to_the_32(tmp_path, blocks, count):
    """The real `__global__` wrapper runs a kernel that only prints its items."""
    source = sources.inlined("cuda.cu").replace("EACH_KERNEL(WRAP)", PROBE)
    sizes = [f"-DBLOCK={cuda.BLOCK}", f"-DBLOCKS={blocks}", f"-DCOUNT={count}"]
    subprocess.run([*COMPILER, *sizes, "-o", tmp_path / "probe", "-"], input=source, text=True, check=True)
    printed = subprocess.run(tmp_path / "probe", capture_output=True, check=True, timeout=60).stdout
    threads = blocks * cuda.BLOCK
    assert list(map(int, printed.split())) == list(range(threads - 1, count, threads))


def test_no_kernel_narrows_a_number_without_a_cast():
    command = [*COMPILER, "-fsyntax-only", "-Werror=conversion", "-"]
    done = subprocess.run(command, input=sources.inlined("cuda.cu"), text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
