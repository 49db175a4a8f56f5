import pickle
from pathlib import Path

import pytest

from tests.helpers import TASKS, cli, cli_error

pytestmark = pytest.mark.stack


@pytest.mark.parametrize('task', TASKS)
def test_writes_a_picture_and_a_prediction_for_each_image(demos, trained, task):
    demo, out = demos[task], 'masks' if task == 'seg' else 'out.pkl'
    cli('test', demo.config, trained(task), *demo.args('run'), '--show-dir', 'shown', '--out', out)
    assert len(list(Path('shown').rglob('*.png'))) == 9
    saved = list(Path(out).iterdir()) if task == 'seg' else pickle.loads(Path(out).read_bytes())
    assert len(saved) == 9


@pytest.mark.parametrize('task', TASKS)
def test_mixed_precision_scores(demos, trained, task):
    every_box = ['--cfg-options', 'model.test_cfg.rcnn.score_thr=0'] * (task == 'det')
    assert demos[task].test(trained(task), '--amp', *every_box)


def test_tta_uses_the_configs_pipeline_or_else_flips(demos, trained):
    config = Path('tta.py')
    config.write_text(
        f'_base_ = {str(demos["seg"].config)!r}\n'
        'tta_pipeline = _base_.tta_pipeline\n'
        'for resize in tta_pipeline[1].transforms[0]:\n'
        '    resize.scale = (resize.scale[0] // 8, resize.scale[1] // 8)\n'
    )
    cli('test', config, trained('seg'), *demos['seg'].args('run'), '--tta')
    assert 'mIoU' in next(Path('run').glob('*/*.json')).read_text()
    assert 'accuracy/top1' in demos['cls'].test(trained('cls'), '--tta')
    det = demos['det']
    assert 'masks' in cli_error('test', det.config, trained('det'), *det.args('run'), '--tta')
