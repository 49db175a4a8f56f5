import dataclasses
import re

import pytest
import torch

from rdnet_mm.ops import dispatch
from rdnet_mm.ops.registry import fast_ops
from tests.helpers import cli, python

pytestmark = pytest.mark.stack


def rows(report, form):
    row = rf'^(\w+(?: \w+)?) +{form} .*?(ok|not used: .*|WRONG: .*)$'
    return dict(re.findall(row, report, re.MULTILINE))


def test_reports_the_versions_and_every_fast_path(capsys):
    cli('doctor')
    report = capsys.readouterr().out
    assert re.search(rf'^torch +{re.escape(torch.__version__.split("+")[0])}', report, re.MULTILINE)
    assert rows(report, 'torch') == dict.fromkeys(fast_ops(), 'ok')


@pytest.mark.gpu
def test_reports_every_kernel_and_why_one_is_not_used(capsys, monkeypatch):
    op = fast_ops()['layer_norm']
    monkeypatch.setattr(dispatch, 'FAST_OPS', dispatch.FAST_OPS.copy())
    monkeypatch.setattr('rdnet_mm.ops.registry.FAST_OPS', dispatch.FAST_OPS)
    dataclasses.replace(op, kernel_form=lambda *args: op.kernel_form(*args) * 1.1)
    cli('doctor')
    kernels = rows(capsys.readouterr().out, 'Triton')
    assert kernels.keys() == {name for name, op in fast_ops().items() if op.kernel_form}
    assert 'disagrees' in kernels.pop('layer_norm')
    assert all(result == 'ok' or 'times as long' in result for result in kernels.values())


def test_a_wrong_torch_form_fails_the_check(capsys, monkeypatch):
    op = fast_ops()['layer_norm']
    monkeypatch.setattr(dispatch, 'FAST_OPS', {})
    monkeypatch.setattr('rdnet_mm.ops.registry.FAST_OPS', dispatch.FAST_OPS)
    dataclasses.replace(op, torch_form=lambda *args: op.reference(*args) * 1.1, kernel_form=None)
    with pytest.raises(SystemExit) as stop:
        cli('doctor')
    assert stop.value.code == 1
    assert rows(capsys.readouterr().out, 'torch')['layer_norm'].startswith('WRONG')


@pytest.mark.slow
def test_a_broken_install_still_gets_its_report():
    code = "import sys; sys.modules['cv2'] = None; from rdnet_mm.cli import main; main(['doctor'])"
    report = python(code, check=False)
    assert 'OpenCV does not import' in report and 'Traceback' not in report
    assert rows(report, 'torch') == dict.fromkeys(fast_ops(), 'ok')
