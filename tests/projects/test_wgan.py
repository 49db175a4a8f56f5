import json
import shutil
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image

pytest.importorskip('torch_fidelity')

from scipy.linalg import sqrtm
from torch_fidelity import feature_extractor_inceptionv3 as inception

from projects.wgan import run, training
from projects.wgan.networks import GENERATORS
from projects.wgan.scores import Scorer
from projects.wgan.training import GAN, Recipe, gradient_penalty
from rdnet_mm.errors import UserError
from rdnet_mm.nn.rdnet import Mixer
from tests.helpers import ROOT, shell

SHORT = '--quick', '--scorer=pixels', '--samples=12', '--batch-size=4', '--steps=4'


def compare(data, out, *flags):
    run.main([*map(str, ['--data', data, '--out', out, *SHORT, *flags])])
    return json.loads((out / 'results.json').read_text())['generators']


def noise_images(count, low=0, high=256):
    return torch.randint(low, high, (count, 3, 32, 32), dtype=torch.uint8)


@pytest.mark.parametrize(('name', 'millions', 'mixers'), [('residual', 5.4, 0), ('dense', 5.6, 9)])
def test_generators_have_the_papers_sizes(name, millions, mixers):
    generator = GENERATORS[name]()
    assert round(sum(p.numel() for p in generator.parameters()) / 1e6, 1) == millions
    assert sum(isinstance(module, Mixer) for module in generator.modules()) == mixers
    images = generator(torch.randn(2, 128))
    assert images.shape == (2, 3, 32, 32)
    images.square().sum().backward()
    assert all(parameter.grad is not None for parameter in generator.parameters())


def test_both_generators_start_against_the_same_critic():
    critics = [GAN(name, Recipe(shrink=8), torch.device('cpu')).critic for name in GENERATORS]
    torch.testing.assert_close(*(critic.state_dict() for critic in critics), rtol=0, atol=0)


@pytest.mark.parametrize(('slope', 'penalty', 'derivative'), [(3.0, 4, 4), (0.5, 0, 0)])
def test_the_penalty_of_a_linear_critic(slope, penalty, derivative):
    slope = torch.tensor(slope, requires_grad=True)
    real, fake = torch.randn(2, 5, 3, 4, 4)
    loss = gradient_penalty(lambda x: slope * x.sum((1, 2, 3)) / 48**0.5, real, fake)
    loss.backward()
    assert (loss.item(), slope.grad.item()) == pytest.approx((penalty, derivative), abs=1e-5)


def test_the_penalty_is_taken_between_the_real_and_the_fake_images():
    """The critic's slope is 3t at the fraction t of the way, and max(3t − 1, 0)² averages 8/9."""
    real = torch.zeros(20_000, 1, 1, 1)
    penalty = gradient_penalty(lambda x: x.square().sum((1, 2, 3)) / 2, real, real + 3)
    assert penalty.item() == pytest.approx(8 / 9, abs=0.03)


def test_a_step_penalises_a_steep_critic(monkeypatch):
    images, weights = noise_images(4), []
    for penalty_weight in training.PENALTY_WEIGHT, 0:
        monkeypatch.setattr(training, 'PENALTY_WEIGHT', penalty_weight)
        gan = GAN('residual', Recipe(critic_steps=1, batch_size=2, shrink=8), torch.device('cpu'))
        gan.critic.score.weight.data *= 1000
        gan.train_step(0, images)
        weights.append(torch.nn.utils.parameters_to_vector(gan.critic.parameters()))
    assert not torch.equal(*weights)


@pytest.mark.parametrize('name', GENERATORS)
def test_training_moves_the_samples_to_the_data(name, device):
    recipe = Recipe(steps=16, critic_steps=1, batch_size=2, lr=2e-3, critic_lr=2e-3, shrink=8)
    gan, bright = GAN(name, recipe, torch.device(device)), noise_images(10, 200).to(device)
    scorer = Scorer('pixels', bright)
    before = scorer(gan.sample(10))['FID']
    for step in range(recipe.steps):
        gan.train_step(step, bright)
    assert scorer(gan.sample(10))['FID'] < before / 2


def test_fid_is_the_frechet_distance():
    real, fake = noise_images(200), noise_images(150, 0, 128)
    a, b = (x.numpy().reshape(-1, 3, 4, 8, 4, 8).mean((3, 5)).reshape(-1, 48) for x in (real, fake))
    cov_a, cov_b = np.cov(a.T / 255), np.cov(b.T / 255)
    shift = np.sum(((a.mean(0) - b.mean(0)) / 255) ** 2)
    expected = shift + np.trace(cov_a + cov_b - 2 * sqrtm(cov_a @ cov_b).real)
    assert Scorer('pixels', real)(fake) == {'FID': pytest.approx(expected, rel=1e-5)}


def test_is_counts_the_classes_that_are_told_apart():
    scorer = Scorer('pixels', noise_images(10))
    scorer.extractor = lambda x: (torch.rand(len(x), 48), 50 * torch.eye(4)[x[:, 0, 0, 0].long()])
    assert scorer(noise_images(2000, 0, 4))['IS'] == pytest.approx(4, rel=0.02)


def test_a_timm_classifier_gives_the_features_and_logits(monkeypatch):
    net = timm.create_model('resnet10t', num_classes=7).eval()
    monkeypatch.setattr(timm, 'create_model', lambda *_, **__: net)  # in place of a download
    white = torch.full((10, 3, 32, 32), 255, dtype=torch.uint8)
    features, logits = Scorer('timm/resnet10t', white).extractor(white[:1])
    normalised = (1 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    torch.testing.assert_close(logits, net(normalised.view(1, 3, 1, 1).repeat(1, 1, 64, 64)))
    torch.testing.assert_close(net.fc(features), logits)


def test_inception_is_the_default_and_nothing_stands_in_for_it(colours, server, monkeypatch):
    monkeypatch.setattr(inception, 'URL_INCEPTION_V3', f'{server.url}/inception.pth')
    with pytest.raises(UserError, match="Cannot download Inception's weights"):
        run.main(['--data', str(colours), '--out', 'out'])
    assert server.requests == [('GET', '/inception.pth')]


@pytest.mark.slow
def test_inception_gives_both_scores(server, monkeypatch):
    with monkeypatch.context() as patch:  # to build the network with random weights
        patch.setattr(inception, 'load_state_dict_from_url', lambda *_, **__: {})
        patch.setattr(inception.FeatureExtractorInceptionV3, 'load_state_dict', lambda *_: None)
        random = inception.FeatureExtractorInceptionV3('inception', ['2048'])
    torch.save(random.state_dict(), server.folder / 'inception.pth')
    monkeypatch.setattr(inception, 'URL_INCEPTION_V3', f'{server.url}/inception.pth')
    images = noise_images(10)
    scorer = Scorer('inception', images)
    assert [output.shape for output in scorer.extractor(images[:1])] == [(1, 2048), (1, 1008)]
    assert scorer(images) == pytest.approx({'FID': 0, 'IS': 1}, abs=1e-4)


def test_a_resumed_run_equals_an_unbroken_one(colours, tmp_path, monkeypatch):
    whole = compare(colours, tmp_path / 'whole')
    assert [row['step'] for row in whole['dense']['history']] == [0, 2, 4]
    assert Image.open(tmp_path / 'whole/samples.png').size == (1240, 320)

    steps, train_step = [], GAN.train_step

    def interrupted(gan, step, images):
        steps.append(step)
        if len(steps) == 8:
            raise KeyboardInterrupt
        train_step(gan, step, images)

    monkeypatch.setattr(GAN, 'train_step', interrupted)
    out = tmp_path / 'broken'
    with pytest.raises(KeyboardInterrupt):
        compare(colours, out)
    assert compare(colours, out) == whole
    assert steps == [0, 1, 2, 3, 0, 1, 2, 3, 2, 3]


def test_only_overwrite_replaces_another_run(colours, tmp_path):
    data, out = shutil.copytree(colours, tmp_path / 'data'), tmp_path / 'out'
    flags = '--steps', 1
    first = compare(colours, out, *flags)
    assert compare(data, out, *flags) == first
    (out / 'residual.pth').unlink()  # the second checkpoint too is checked before any training
    saved = (out / 'dense.pth').read_bytes()
    with pytest.raises(UserError, match=r'dense\.pth was trained with seed=0, not 1'):
        compare(data, out, *flags, '--seed', 1)
    Image.new('RGB', (32, 32)).save(data / 'train/grass/0.png')
    with pytest.raises(UserError, match='was trained on other images'):
        compare(data, out, *flags)
    assert (out / 'dense.pth').read_bytes() == saved and not (out / 'residual.pth').exists()
    assert compare(data, out, *flags, '--overwrite')['dense']['FID'] != first['dense']['FID']


def test_help_gives_the_defaults():
    text = ' '.join(run.build_parser().format_help().split())
    assert 'updates of each generator (default: 100000, or 200 with --quick)' in text


def test_mistakes_are_refused(colours, tmp_path):
    with pytest.raises(UserError, match='--scorer vgg is unknown'):
        compare(colours, tmp_path, '--scorer', 'vgg')
    with pytest.raises(UserError, match='Cannot load --scorer timm/nothing'):
        compare(colours, tmp_path, '--scorer', 'timm/nothing')
    with pytest.raises(UserError, match='must be positive'):
        compare(colours, tmp_path, '--lr', -1)
    with pytest.raises(UserError, match='diverged by step 2'):
        compare(colours, tmp_path / 'diverges', '--lr', 'inf')
    (tmp_path / 'dense.pth').write_text('mine')
    with pytest.raises(UserError, match='pass --overwrite'):
        compare(colours, tmp_path)
    assert (tmp_path / 'dense.pth').read_text() == 'mine'


@pytest.mark.slow
def test_a_short_form_of_the_quick_script(colours, tmp_path):
    script = ROOT / 'projects/wgan/run.py'
    shell(sys.executable, script, '--data', colours, '--out', tmp_path, *SHORT)
    results = json.loads((tmp_path / 'results.json').read_text())['generators']
    assert {name: row['step'] for name, row in results.items()} == {'residual': 4, 'dense': 4}
