"""Fourier transforms, against NumPy's in float64."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.support.models import (
    Fed,
    assert_matches,
    check,
    compile_for,
    random,
    reference,
    single_node,
)


def joined(x):
    return x[..., 0].astype(np.complex128) + (1j * x[..., 1] if x.shape[-1] == 2 else 0)


def parted(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


@pytest.mark.parametrize(
    ("length", "parts", "inverse"),
    [
        (1, 1, 0),
        (12, 2, 1),
        (400, 1, 0),
        (257, 2, 0),
        pytest.param(1 << 16, 2, 1, marks=pytest.mark.full),
    ],
)
def test_direct_factored_and_prime_lengths(target, length, parts, inverse):
    x = random(2, length, parts)
    expected = (np.fft.ifft if inverse else np.fft.fft)(joined(x))
    case = single_node("DFT", Fed(x, ("n", length, parts)), inverse=inverse)
    check(*case, target, expected=[parted(expected)])


def test_a_length_from_data_pads_or_cuts(target):
    x = random(9, 3, 1)
    model, _ = single_node("DFT", Fed(x), Fed(np.int64(1)), np.int64(0), onesided=1)
    run = compile_for(model, target)
    for n in (1, 2, 5, 9, 16, 1001):
        expected = parted(np.fft.rfft(joined(x).real, n, axis=0))
        assert_matches(run({"x0": x, "x1": np.array(n)}), [expected])
    with pytest.raises(tk.TensorkilnError, match="DFT 'it'"):
        run({"x0": x, "x1": np.array(0)})


@pytest.mark.parametrize("length", [None, 7, 15])
def test_the_inverse_of_half_a_spectrum(target, length):
    x = random(2, 6, 2)
    expected = np.fft.irfft(joined(x), length).astype(np.float32)[..., None]
    case = single_node("DFT", Fed(x), length and np.int64(length), inverse=1, onesided=1)
    check(*case, target, expected=[expected])


def test_stft_of_any_length(target):
    model, _ = single_node("STFT", Fed(random(1, 99, 1), ("n", "t", 1)), np.int64(10), random(32))
    check(model, [{"x0": random(2, t, 1)} for t in (32, 41, 300)], target, oracle=reference)
    with pytest.raises(tk.TensorkilnError, match="length 31 has no frame of 32"):
        compile_for(model, target)({"x0": random(1, 31, 1)})


def test_mel_weights(target):
    operands = [*np.array([20, 512, 16000]), *np.array([60, 7600], np.float32)]
    check(*single_node("MelWeightMatrix", *map(Fed, operands)), target, oracle=reference)
