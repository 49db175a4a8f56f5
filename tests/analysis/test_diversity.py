from math import isnan

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rdnet_mm.analysis.diversity import diversity, raw_margins


def test_a_worked_example():
    votes = torch.tensor([[0, 0, 0], [0, 1, 1], [1, 2, 2], [0, 0, 2]])
    margins = raw_margins(F.one_hot(votes, 3).float(), torch.zeros(4).long())
    assert margins.tolist() == [[1, 1, 1], [1, -1, -1], [0, -1, -1], [1, 1, -1]]

    result, strength = diversity(margins), 1 / 12
    correlation = np.corrcoef(margins.T.numpy())[np.triu_indices(3, 1)].mean()
    assert result == pytest.approx(
        dict(strength=strength, correlation=correlation, top1_0=75, top1_1=50, top1_2=25)
        | dict(bound=correlation * (1 - strength**2) / strength**2)
    )


def test_the_probabilities_settle_a_tied_vote():
    logits = torch.tensor([[[0.0, 1, 0], [0, 0, 5]]])
    assert raw_margins(logits, torch.tensor([0])).tolist() == [[0, -1]]


def test_undefined_values_are_nan():
    assert isnan(diversity(torch.tensor([[1], [-1], [1]]))['correlation'])
    assert isnan(diversity(torch.tensor([[-1, -1], [-1, 0], [1, 1]]))['bound'])
