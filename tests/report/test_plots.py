"""Plots show the numbers of the result that they come from."""

import sys

import numpy as np
import pytest
from helpers import least_squares, linear_data
from numpy.testing import assert_allclose
from scipy import stats

import mest_jax as mx

X, y = linear_data()
NAMES = ["a", "$ to $^", "c"]


@pytest.fixture(scope="module")
def res():
    return mx.fit(least_squares, np.zeros(3), (X, y), names=NAMES)


def test_coefficients_with_names_that_are_not_formulas(res):
    ax = res.plot(NAMES[1:], level=0.9)
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], res.conf_int(0.9)[1:])
    assert_allclose(ax.lines[0].get_xdata(), res.estimate[1:])
    assert res.plot(ax=ax) is ax
    ax.figure.canvas.draw()


def test_estimates_that_are_not_identified_are_not_drawn():
    ax = mx.fit(least_squares, np.zeros(3), (X[:, [0, 1, 1]], y)).plot()
    assert np.isnan(ax.lines[0].get_xdata()).tolist() == [False, True, True]
    assert ax.get_yticklabels()[1].get_text() == "theta[1] (no interval)"


def test_bootstrap_against_the_sandwich(res):
    boot = res.bootstrap(400)
    ax = boot.plot("c")
    where, density = ax.lines[0].get_data()
    assert_allclose(density, stats.norm(res.estimate[2], res.se[2]).pdf(where))
    assert_allclose(ax.patches[0].get_x(), boot.replicates[:, 2].min())


def test_the_profile_crosses_its_line_at_the_interval(res):
    curve, line = res.plot_profile("c").lines
    heights = np.interp(res.conf_int(method="profile")[2], *curve.get_data())
    assert_allclose(heights, line.get_ydata(), rtol=0.01)


def test_influence_and_trace(res):
    moves = np.array(res.plot_influence("c").collections[0].get_segments())[:, 1]
    assert_allclose(moves[:, 1] @ moves[:, 1], 1)
    assert moves[0, 0] == np.abs(res.influence()[:, 2]).argmax()
    assert res.plot_trace().lines[0].get_ydata()[0] == res.trace.gradient_norms[0]


def test_a_missing_extra_gives_the_command(res, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r'pip install "mest-jax\[plot\]"'):
        res.plot()
