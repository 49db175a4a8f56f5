import pytest
import torch
from mmengine.config import Config

from rdnet_mm.engine.build import model_of
from rdnet_mm.errors import UserError
from rdnet_mm.nn import rdnet_channels
from rdnet_mm.tasks import task_named
from tests.helpers import TINY

pytestmark = pytest.mark.stack
BACKBONES = {
    'RDNet': (dict(arch=TINY), rdnet_channels(TINY)),
    'ResNet': (dict(depth=18, base_channels=8, stem_channels=8), [8, 16, 32, 64]),
}


def classifier(kind='ResNet', **head):
    backbone, channels = BACKBONES[kind]
    model = dict(
        type='ImageClassifier',
        data_preprocessor=dict(num_classes=5),
        backbone=dict(backbone, type=kind, out_indices=(0, 1, 2, 3)),
        neck=dict(type='LCFNeck', in_channels=channels, channels=32, depth=2),
        head=dict(head, type='LCFHead', num_classes=5, in_channels=32, width=16, embed_channels=32),
        train_cfg=dict(augments=[dict(type='Mixup', alpha=0.8), dict(type='CutMix', alpha=1.0)]),
    )
    return model_of(Config(dict(model=model, default_scope='mmpretrain')))


@pytest.mark.parametrize('kind', BACKBONES)
@pytest.mark.parametrize('half', [False, True])
def test_trains_on_any_backbone_and_logs_both_terms(kind, half, device):
    model = classifier(kind, loss=dict(label_smoothing=0.1)).to(device)
    data = model.data_preprocessor(task_named('cls').random_batch(4, (64, 64), 5), True)
    with torch.autocast(device, torch.bfloat16, enabled=half):
        loss, logs = model.parse_losses(model(**data, mode='loss'))
    loss.backward()
    assert list(logs) == ['loss', 'loss_ce', 'loss_decorrelation']
    assert logs['loss_decorrelation'] < 0 < logs['loss']
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_predicts_from_the_mean_of_the_logits():
    for sample in classifier().eval().test_step(task_named('cls').random_batch(2, (64, 64), 5)):
        assert sample.subnet_logits.shape == (3, 5)
        torch.testing.assert_close(sample.pred_score, sample.subnet_logits.mean(0).softmax(0))


@pytest.mark.parametrize('weight', [-1, -1.5, float('nan')])
def test_an_unbounded_weight_is_refused(weight):
    with pytest.raises(UserError, match='must be above -1'):
        classifier(loss=dict(weight=weight))
