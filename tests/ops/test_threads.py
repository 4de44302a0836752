"""The extension's loops, on torch's OpenMP threads (the search) and on its own pool (the codec)."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dualcast import Tokenizer
from dualcast.model.checkpoint import BUNDLED
from dualcast.ops import backends


def encode_from_several_threads():
    random, native = np.random.default_rng(0), backends.native()
    latents, codebooks = random.standard_normal((1000, 16), "f"), random.standard_normal((2, 256, 16), "f")
    codec = Tokenizer.load(BUNDLED).operator()._native

    def encode(threads):
        return np.c_[native.rvq_encode(latents, codebooks, threads), codec.encode(latents, threads)]

    expected = encode(1)
    assert np.array_equal(encode(3), expected)
    with backends.beside_torch():
        assert np.array_equal(encode(3), expected)
    with ThreadPoolExecutor(3) as callers:
        for codes in callers.map(encode, [4, 2, 3] * 5):
            assert np.array_equal(codes, expected)


def test_concurrent_callers_get_the_serial_result():
    encode_from_several_threads()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_workers():
    encode_from_several_threads()
    child = multiprocessing.get_context("fork").Process(target=encode_from_several_threads, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
