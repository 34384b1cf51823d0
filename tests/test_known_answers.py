"""Rung 1 of the check ladder: published vectors, and our own frozen streams."""

import pytest

from gpusampler import selfcheck
from gpusampler.backends import signatures as sig
from gpusampler.streams.base import random_bits

# Philox4x32-10 from Random123's kat_vectors: four counter words, two key words, four output words.
PHILOX = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


@pytest.mark.parametrize("vector", PHILOX)
def test_philox(backend, vector):
    words = [int(word, 16) for word in vector.split()]
    position, domain, seed, *expected = (
        low | high << 32 for low, high in zip(words[::2], words[1::2], strict=True)
    )
    out = backend.empty(2)
    backend.launch(sig.Philox(out, seed, domain, position), 1)
    assert [word & sig.MASK for word in out.tolist()] == expected
    assert list(random_bits(seed, domain, position)) == expected


@pytest.mark.parametrize("name", selfcheck.CASES)
def test_known_answer(backend, name):
    assert selfcheck.answer(name) == selfcheck.known_answers()[name]


def test_every_known_answer_has_a_case():
    assert list(selfcheck.known_answers()) == list(selfcheck.CASES)
