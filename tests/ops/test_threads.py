"""The extension's loops run on torch's OpenMP threads, and on its own pool in a forked child."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dualcast.ops import backends


def encode_from_several_threads():
    random, encode = np.random.default_rng(0), backends.native().rvq_encode
    latents, codebooks = random.standard_normal((3000, 16), "f"), random.standard_normal((2, 256, 16), "f")
    expected = encode(latents, codebooks, 1)
    assert np.array_equal(encode(latents, codebooks, 3), expected)
    with ThreadPoolExecutor(3) as callers:
        for codes in callers.map(lambda threads: encode(latents, codebooks, threads), [4, 2, 3] * 10):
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
