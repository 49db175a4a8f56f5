import pytest
import torch
import torch.nn.functional as F
from mmengine.config import ConfigDict
from mmengine.registry import init_default_scope
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

from rdnet_mm.errors import UserError
from tests.helpers import EXACT, assert_same_function, randomise, relative_error

pytestmark = pytest.mark.stack
CHANNELS, SIZES = [3, 4, 5, 6], [(19, 25), (9, 12), (4, 6), (2, 3)]
WEIGHTS = [0.5, 2.0, 1.0, 0.1, 3.0]
# mmseg computes its accuracy in float32.
ACCURACY = dict(rtol=1e-5, atol=0, check_dtype=False)


@pytest.fixture(params=['UPerHead', 'FCNHead'])
def heads(request, device):
    init_default_scope('mmseg')
    inputs = dict(in_channels=CHANNELS, in_index=[0, 1, 2, 3])
    if request.param == 'FCNHead':
        inputs = dict(in_channels=4, in_index=1)

    def build(**options):
        cfg = dict(inputs, channels=8, num_classes=5, dropout_ratio=0, norm_cfg=dict(type='BN'))
        stock, fused = (
            MODELS.build(ConfigDict(cfg | options, type=kind)).double().to(device)
            for kind in (request.param, f'Fused{request.param}')
        )
        fused.load_state_dict(randomise(stock).state_dict())
        return stock, fused

    return build


@pytest.fixture
def features(device):
    return [
        torch.randn(2, c, *size, dtype=torch.float64, device=device)
        for c, size in zip(CHANNELS, SIZES, strict=True)
    ]


def labelled(device, ignored):
    labels = torch.randint(5, (2, 1, 77, 101), device=device)
    labels[torch.rand(labels.shape, device=device) < ignored] = 255
    return labels, [SegDataSample(gt_sem_seg=PixelData(data=mask)) for mask in labels]


def ce(**options):
    return dict(loss_decode=dict(type='CrossEntropyLoss', **options))


def with_dice(**options):
    dice = dict(type='SoftDiceLoss', loss_weight=0.7)
    return dict(loss_decode=[ce(**options)['loss_decode'], dice])


@pytest.mark.parametrize(
    ('options', 'ignored'),
    [
        (dict(align_corners=False), 0.3),
        (dict(align_corners=True), 0.3),
        (dict(norm_cfg=None), 0),
        (ce(avg_non_ignore=True, loss_weight=0.4, loss_name='loss_x'), 0.3),
        (ce(reduction='sum'), 0.3),
        (ce(class_weight=WEIGHTS), 0),
        (dict(ce(class_weight=WEIGHTS), ignore_index=0), 0),
        (dict(ce(class_weight=WEIGHTS, avg_non_ignore=True), ignore_index=0), 0),
        (dict(loss_decode=[dict(type='CrossEntropyLoss'), dict(type='DiceLoss')]), 0.3),
        (with_dice(avg_non_ignore=True), 0.3),
        (dict(with_dice(class_weight=WEIGHTS), align_corners=True), 0.3),
        (with_dice(class_weight=[0.0, *WEIGHTS[1:]]), 0.3),
        (dict(sampler=dict(type='OHEMPixelSampler', min_kept=500)), 0.3),
    ],
)
def test_outputs_losses_and_gradients_equal_stock(heads, features, device, options, ignored):
    stock, fused = heads(**options)
    _, samples = labelled(device, ignored)
    torch.testing.assert_close(fused(features), stock(features), **EXACT)
    features = [x.requires_grad_() for x in features]
    results = []
    for head in fused, stock:
        losses = head.loss(features, samples, None)
        accuracy = losses.pop('acc_seg')
        inputs = [*head.parameters(), features[1]]
        results.append((accuracy, losses, torch.autograd.grad(sum(losses.values()), inputs)))
    torch.testing.assert_close(results[0][0], results[1][0], **ACCURACY)
    torch.testing.assert_close(results[0][1:], results[1][1:], **EXACT)
    torch.testing.assert_close(fused.state_dict(), stock.state_dict(), **EXACT)


@pytest.mark.parametrize('options', [ce(), ce(avg_non_ignore=True), ce(class_weight=WEIGHTS)])
def test_an_all_ignored_batch_has_no_loss_and_no_gradient(heads, features, device, options):
    _, fused = heads(**options)
    loss = fused.loss(features, labelled(device, 1)[1], None)['loss_ce']
    loss.backward()
    assert loss == 0 and not any(p.grad.any() for p in fused.parameters())


def test_class_weights_with_ignored_pixels_follow_torch(heads, features, device):
    _, fused = heads(**ce(class_weight=WEIGHTS))
    labels, samples = labelled(device, 0.3)

    def reference():
        logits = F.interpolate(fused(features), labels.shape[2:], mode='bilinear')
        return F.cross_entropy(logits, labels[:, 0], logits.new_tensor(WEIGHTS), ignore_index=255)

    assert_same_function(
        lambda: fused.loss(features, samples, None)['loss_ce'],
        reference,
        list(fused.parameters()),
        **EXACT,
    )


def test_a_label_past_the_last_class_is_explained(heads, features, device):
    if device != 'cpu':
        pytest.skip('only a CPU looks')
    with pytest.raises(UserError, match='label 4, but the head has 4 classes'):
        heads(num_classes=4)[1].loss(features, labelled(device, 0)[1], None)


def test_a_hook_on_any_layer_sees_what_it_would_in_stock(heads, features):
    stock, fused = heads(dropout_ratio=0.5)
    for name, _ in list(stock.named_modules())[1:]:  # one at a time: any one hook must be enough
        seen = []
        for head in fused, stock:
            seen.append([])
            layer = head.get_submodule(name)
            with layer.register_forward_hook(lambda *call, into=seen[-1]: into.append(call[2])):
                torch.manual_seed(0)
                head(features)
        torch.testing.assert_close(*seen, **EXACT, msg=lambda text, name=name: f'{name}: {text}')


def test_half_precision_rounds_about_as_stock_does(heads, features, device):
    if device == 'cpu':
        pytest.skip('the half-precision forms are for GPUs')
    _, samples = labelled(device, 0.3)

    def gradients(head, inputs, half):
        with torch.autocast(device, torch.bfloat16, half):
            loss = head.loss(inputs, samples, None)['loss_ce']
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(head.parameters()))])

    errors = torch.zeros(2)
    for _ in range(4):  # a ReLU that flips makes any one network's error erratic
        stock, fused = heads(channels=32)
        truth, inputs = gradients(stock, features, False), [x.float() for x in features]
        errors += torch.tensor(
            [
                relative_error(gradients(head.float(), inputs, True), truth)
                for head in (fused, stock)
            ]
        )
    assert errors[0] < 1.5 * errors[1]
