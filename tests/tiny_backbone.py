"""A fixture that makes `rdnet_t` small, so that the configs that `new` writes train in a moment."""

from dataclasses import replace

import pytest

from rdnet_mm.nn import rdnet
from tests.helpers import TINY


@pytest.fixture(autouse=True)
def tiny_rdnet(monkeypatch):
    monkeypatch.setitem(rdnet.ARCHS, 'tiny', replace(rdnet.ARCHS['tiny'], **TINY))
