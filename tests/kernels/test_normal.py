import numpy as np

from featstore_kernels.random import draw_normal, random_bits


def drawn(key, rows, width, std=1.0):
    draw_normal(key, std, rows, out := np.empty((len(rows), width), np.float32))
    return out


def test_it_is_box_and_mullers_method_on_each_values_own_bits():
    rows, width = np.array([7, 0, 2**38, 7, 3]), 1001
    counters = (rows[:, None] * width + np.arange(width)).ravel()
    with np.errstate(over="ignore"):
        bits = np.array([random_bits.py_func(5, counter) for counter in counters])
    radius = np.sqrt(-2 * np.log(((bits >> np.uint64(33)) + 0.5) / 2**31))
    expected = 3 * radius * np.sin(bits.astype(np.int32) * (np.pi / 2**32))
    np.testing.assert_allclose(drawn(5, rows, width, 3.0).ravel(), expected, atol=2e-5)


def test_values_are_normal_and_independent():
    values = drawn(1, np.arange(20_000), 50)
    quantiles = np.quantile(values, [0.00135, 0.15866, 0.5, 0.84134, 0.97725])
    np.testing.assert_allclose(quantiles, [-3, -1, 0, 1, 2], atol=0.02)
    assert np.abs(np.cov(values.T) - np.eye(50)).max() < 0.04
