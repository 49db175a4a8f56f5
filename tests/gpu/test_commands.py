"""Train, resume, test and predict on the pretend GPU, against the same work on a CPU in float32."""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from rdnet_mm.data.shapes import write_dataset
from rdnet_mm.engine.predictor import Predictor
from tests.helpers import (
    ROOT,
    TASKS,
    Demo,
    cli,
    last_checkpoint,
    log_of,
    python,
    read_metrics,
    relative_error,
)
from tests.pretend_gpu.device import DEVICE

pytestmark = pytest.mark.gpu
CAPABILITIES = {torch.bfloat16: (9, 0), torch.float16: (7, 5)}
STEPS = 3
#: The two devices would draw different numbers, so nothing is dropped and every anchor is sampled.
#: Rounding would change which proposals are kept, so the RoI head gets the true boxes alone.
NOTHING_RANDOM = {
    'seg': ['model.decode_head.dropout_ratio=0', 'model.auxiliary_head.dropout_ratio=0'],
    'det': [
        'model.train_cfg.rpn.sampler.num=4096',
        'model.train_cfg.rpn_proposal.min_bbox_size=99',
    ],
    'cls': [],
}


@dataclass
class Case:
    """A demo, and the folder in which the CPU works on it."""

    demo: Demo
    cpu: Path

    @property
    def start(self):
        """Weights that have learnt something. Random ones give the same loss on any features."""
        return last_checkpoint(self.cpu / 'start')

    def warm_up(self):
        flags = '--total-batch', 4, '--max-iters', 60, '--no-validate'
        return 'train', self.demo.config, *self.demo.args(self.cpu / 'start'), *flags

    def train(self, folder, *flags):
        options = [
            f'load_from={self.cpu / "start"}',
            'model.backbone.drop_path_rate=0',
            'optim_wrapper.optimizer.lr=1e-5',
            'optim_wrapper.loss_scale.init_scale=256',  # so that float16 skips no step
            'log_processor.window_size=1',
            'default_hooks.logger.interval=1',
            'default_hooks.checkpoint.by_epoch=False',
            f'default_hooks.checkpoint.interval={STEPS - 1}',
            *NOTHING_RANDOM[self.demo.task],
        ]
        flags = '--total-batch', 2, '--max-iters', STEPS, *flags, '--cfg-options', *options
        return 'train', self.demo.config, *self.demo.args(folder), *flags

    def test(self, folder, *flags):
        out = '--out', f'{folder}.json', '--out-item', 'metrics'
        if options := NOTHING_RANDOM[self.demo.task]:  # a detector's loss samples anchors
            flags += '--cfg-options', *options
        return 'test', self.demo.config, self.cpu / 'start', *self.demo.args(folder), *out, *flags

    def predict(self):
        (folder,) = self.demo.root.glob('images/val' if self.demo.task == 'seg' else 'val')
        return [result.labels for result in Predictor(self.demo.config, self.start)(folder)]

    def run_on_cpu(self):
        cli(*self.warm_up())
        cli(*self.train(self.cpu / 'train'))
        cli(*self.test(self.cpu / 'test'))
        (self.cpu / 'predicted').write_bytes(pickle.dumps(self.predict()))


@pytest.fixture(scope='module', params=TASKS)
def case(request, tmp_path_factory):
    """The CPU's part is done, in a process that has no pretend GPU."""
    if not DEVICE.installed:
        pytest.skip('needs the pretend GPU, as in `make test-gpu`')
    task, root = request.param, tmp_path_factory.mktemp('commands')
    write_dataset(task, root / 'data', train=48, val=9 if task == 'cls' else 3)
    case = Case(Demo(task, root / 'data'), root)
    work = f'import pickle, rdnet_mm.plugin; pickle.loads({pickle.dumps(case)}).run_on_cpu()'
    python(work, PYTHONPATH=ROOT)
    return case


@pytest.fixture(params=CAPABILITIES, ids=['bfloat16', 'float16'])
def dtype(request, pretend_gpu):
    pretend_gpu.capability = CAPABILITIES[request.param]
    return request.param


def logged(folder):
    (path,) = Path(folder).glob('*/vis_data/scalars.json')
    return [json.loads(line) for line in path.read_text().splitlines()]


def losses(folder):
    return [step['loss'] for step in logged(folder)[:STEPS]]


def scores(figures):
    return {name: x for name, x in figures.items() if 'time' not in name and name != 'step'}


def saved(folder):
    return torch.load(last_checkpoint(folder), weights_only=True)


def mean_gradient(folder):
    """AdamW's first moment: the moving average of all the steps' gradients."""
    states = saved(folder)['optimizer']['state']
    return torch.cat([states[index]['exp_avg'].flatten() for index in sorted(states)])


def assert_same_scores(got, expected, dtype):
    """Each percentage to one point. COCO's figures are shares, and one box moves them by more."""
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        if 'loss' not in name:
            assert got[name] == pytest.approx(value, abs=0.05 if 'coco' in name else 1), name
        else:
            assert got[name] == pytest.approx(value, rel=torch.finfo(dtype).eps), name


def test_training_matches_the_cpu_and_resumes_exactly(case, dtype):
    cli(*case.train('whole', '--no-validate'))
    assert f'{dtype} on cuda' in log_of('whole')
    eps = torch.finfo(dtype).eps
    assert losses('whole') == pytest.approx(losses(case.cpu / 'train'), rel=eps)
    # Rounding errors add up through the layers, forward and then backward.
    assert relative_error(mean_gradient('whole'), mean_gradient(case.cpu / 'train')) < 16 * eps

    cli(*case.train('resumed', '--resume', f'whole/iter_{STEPS - 1}.pth'))
    whole, resumed = saved('whole'), saved('resumed')
    torch.testing.assert_close(resumed['state_dict'], whole['state_dict'], rtol=0, atol=0)
    assert torch.equal(mean_gradient('resumed'), mean_gradient('whole'))
    assert resumed['optimizer'].get('loss_scaler') == whole['optimizer'].get('loss_scaler')
    validated = (scores(logged(folder)[-1]) for folder in ('resumed', case.cpu / 'train'))
    assert_same_scores(*validated, dtype)


def test_scores_match_the_cpu(case, dtype):
    cli(*case.test('test', '--amp'))
    got, expected = (scores(read_metrics(Path(folder, 'test.json'))) for folder in ('', case.cpu))
    assert_same_scores(got, expected, dtype)


def test_predictions_match_the_cpu(case, dtype):
    with torch.autocast('cuda', dtype):
        predicted = case.predict()
    expected = pickle.loads((case.cpu / 'predicted').read_bytes())
    eps = torch.finfo(dtype).eps
    for got, cpu in zip(predicted, expected, strict=True):
        if cpu.pixels is not None:
            assert np.mean(got.pixels != cpu.pixels) < eps
            continue
        # Rounding may reorder results and drop the weakest, so the CPU's best one is looked up.
        if cpu.boxes is None:
            same = list(got.classes).index(cpu.classes[0])
        else:
            same = np.abs(got.boxes - cpu.boxes[0]).sum(axis=1).argmin()
            np.testing.assert_allclose(got.boxes[same], cpu.boxes[0], atol=96 * eps)
            assert np.mean(got.masks[same] != cpu.masks[0]) < eps
        assert got.classes[same] == cpu.classes[0]
        assert got.scores[same] == pytest.approx(cpu.scores[0], abs=eps)
