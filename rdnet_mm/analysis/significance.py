"""Tell real differences between scores from the noise between seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean, stdev

from scipy.stats import ttest_ind_from_stats

#: The chance that is accepted of calling any one of a comparison's differences real when none is.
LEVEL = 0.05


@dataclass(frozen=True)
class Difference:
    """By how much the mean score of `higher` exceeds that of `lower`."""

    higher: str
    lower: str
    gap: float
    #: Welch's two-sided p-value with Holm's correction. None if the noise is unknown.
    p: float | None

    @property
    def is_real(self) -> bool:
        return self.p is not None and self.p < LEVEL


def differences(scores: Mapping[str, Sequence[float]]) -> list[Difference]:
    """Test every pair, given each candidate's score for each seed. The highest comes first."""
    ranked = sorted(scores, key=lambda name: -fmean(scores[name]))
    pairs = list(combinations(ranked, 2))
    tested = {(a, b): p for a, b in pairs if (p := _welch(scores[a], scores[b])) is not None}
    # Holm: the smallest of n p-values is multiplied by n, the next by n - 1, and none may fall.
    corrected, floor = {}, 0.0
    for rank, pair in enumerate(sorted(tested, key=tested.__getitem__)):
        corrected[pair] = floor = max(floor, min(1.0, (len(tested) - rank) * tested[pair]))
    return [
        Difference(a, b, fmean(scores[a]) - fmean(scores[b]), corrected.get((a, b)))
        for a, b in pairs
    ]


def _welch(a: Sequence[float], b: Sequence[float]) -> float | None:
    # Scores are rounded, so seeds that all tie do not show that there is no noise.
    if min(len(a), len(b)) < 2 or stdev(a) == stdev(b) == 0:
        return None
    summaries = (value for each in (a, b) for value in (fmean(each), stdev(each), len(each)))
    return float(ttest_ind_from_stats(*summaries, equal_var=False).pvalue)
