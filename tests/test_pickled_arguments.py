"""Rules and schedules that version 0.2.0 pickled, as a trainer does among its hyperparameters, still load."""

import io
import pickle

import pytest
import torch

from gpusampler import Blocks, DataSampler, Discrete, Grouped, Linear, Packed, Padded, Root, Source

PICKLED = (
    b"(lp0\nccopy_reg\n_reconstructor\np1\n(cgpusampler.batching.packed\nPacked\np2\nc__built"
    b"in__\nobject\np3\nNtp4\nRp5\n(dp6\nVmax_tokens\np7\nI64\nsVmax_samples\np8\nI5\nsVtoo_long\np"
    b"9\nVerror\np10\nsbag1\n(cgpusampler.batching.padded\nPadded\np11\ng3\nNtp12\nRp13\n(dp14\ng"
    b"7\nI64\nsg8\nNsg9\ng10\nsVmultiple_of\np15\nI4\nsbag1\n(cgpusampler.batching.grouped\nGrou"
    b"ped\np16\ng3\nNtp17\nRp18\n(dp19\nVsize\np20\nI2\nsVgroups\np21\nI3\nsV_rows_a_batch\np22\nI3\n"
    b"sbag1\n(cgpusampler.samplers.source\nBlocks\np23\ng3\nNtp24\nRp25\n(dp26\ng20\nI4\nsVwindo"
    b"w\np27\nI2\nsbag1\n(cgpusampler.schedules\nLinear\np28\ng3\nNtp29\nRp30\n(dp31\nV_steps\np32"
    b"\nI4\nsV_start\np33\ncfractions\nFraction\np34\n(I1\nI1\ntp35\nRp36\nsV_end\np37\ng34\n(I9\nI1\n"
    b"tp38\nRp39\nsV_degree\np40\ng34\n(I1\nI1\ntp41\nRp42\nsV_whole\np43\nI01\nsV_rounded_default"
    b"\np44\nI01\nsV_increment\np45\ng34\n(I1\nI1\ntp46\nRp47\nsV_rise\np48\nI4\nsV_run\np49\nI8\nsbag"
    b"1\n(cgpusampler.schedules\nRoot\np50\ng3\nNtp51\nRp52\n(dp53\ng32\nI4\nsg33\ng34\n(I1\nI1\ntp5"
    b"4\nRp55\nsg37\ng34\n(I9\nI1\ntp56\nRp57\nsg40\ng34\n(I2\nI1\ntp58\nRp59\nsg43\nI01\nsg44\nI01\nsg4"
    b"5\ng34\n(I1\nI1\ntp60\nRp61\nsg48\nI4\nsg49\nI64\nsbag1\n(cgpusampler.schedules\nDiscrete\np6"
    b"2\ng3\nNtp63\nRp64\n(dp65\nV_values\np66\n(lp67\nI1\naI2\nasV_starts\np68\n(lp69\nI0\naI3\nasba"
    b"."
)
RULES = [Packed(64, max_samples=5), Padded(64, multiple_of=4), Grouped(2, 3)]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_they_load_and_work_as_new_ones_do():
    *rules, blocks, linear, root, discrete = pickle.loads(PICKLED)
    assert [*rules, blocks] == [*RULES, Blocks(4, 2)]
    source = Source(30, lengths=range(1, 31))
    for old, new in zip(rules, RULES, strict=True):
        assert list(DataSampler(source, batch_size=old)) == list(DataSampler(source, batch_size=new))
    for old, new in [(linear, Linear(1, 9, 4)), (root, Root(1, 9, 4)), (discrete, Discrete([1, 2], [3]))]:
        assert list(map(old, range(6))) == list(map(new, range(6)))


def test_safe_globals_know_rules_by_the_names_that_they_were_saved_under():
    torch.save(RULES, file := io.BytesIO())
    for name in (b"packed\nPacked", b"padded\nPadded", b"grouped\nGrouped"):
        assert b"gpusampler.batching." + name in PICKLED
        assert b"gpusampler.batching." + name in file.getvalue()
    torch.serialization.add_safe_globals([Packed, Padded, Grouped])
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == RULES
