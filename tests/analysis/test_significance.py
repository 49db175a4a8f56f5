import numpy as np
import pytest
from scipy.stats import ttest_ind

from rdnet_mm.analysis.significance import differences


def test_the_p_values_are_welchs_with_holms_correction():
    scores = dict(b=[41.0, 43.5, 42.0], a=[50.0, 50.5, 49.0], c=[40.0, 44.0, 41.0])
    raw = {
        x + y: ttest_ind(scores[x], scores[y], equal_var=False).pvalue
        for x, y in ('ab', 'ac', 'bc')
    }
    assert raw['ab'] < raw['ac'] < raw['bc']
    found = {pair.higher + pair.lower: pair for pair in differences(scores)}
    expected = dict(ab=3 * raw['ab'], ac=2 * raw['ac'], bc=raw['bc'])
    assert {name: pair.p for name, pair in found.items()} == pytest.approx(expected)
    assert [pair.is_real for pair in found.values()] == [True, True, False]
    assert found['bc'].gap == pytest.approx(0.5)


def test_equal_backbones_are_seldom_told_apart():
    trials = np.random.default_rng(0).normal(size=(300, 4, 3)).tolist()
    false = [any(d.is_real for d in differences(dict(zip('abcd', t, strict=True)))) for t in trials]
    assert np.mean(false) <= 0.05


@pytest.mark.parametrize('scores', [dict(a=[9.0], b=[1.0]), dict(a=[9.0, 9.0], b=[1.0, 1.0])])
def test_nothing_is_real_where_the_noise_is_unknown(scores):
    (pair,) = differences(scores)
    assert (pair.gap, pair.p, pair.is_real) == (8, None, False)
