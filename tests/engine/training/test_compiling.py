"""`train --compile`, on backends that generate no code."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from mmengine.registry import init_default_scope
from torch._subclasses import FakeTensorMode

from rdnet_mm.cli.common import load_config
from rdnet_mm.engine.build import class_count, model_of
from rdnet_mm.engine.training.compiling import blocks, compile_model
from rdnet_mm.tasks import task_of
from tests.helpers import ROOT, log_of, randomise, relative_error, weights

pytestmark = pytest.mark.skipif(torch.__version__ < '2.5', reason='--compile needs torch 2.5')
CONFIGS = {task: ROOT / f'configs/demo/{task}.py' for task in ('seg', 'det', 'cls')}
CONFIGS['lcfnet'] = ROOT / 'benchmarks/configs/lcfnet_cifar10.py'
WITH_CP = 'model.backbone.with_cp=True'


@pytest.fixture(autouse=True)
def _no_graphs_yet():
    torch.compiler.reset()


class Recorder:
    """A backend that keeps each graph, and runs it as it is."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, _inputs):
        self.graphs.append(graph)
        return graph.forward

    def shapes(self):
        """Of each tensor that the graphs make."""
        parts = [m for graph in self.graphs for m in graph.modules() if hasattr(m, 'graph')]
        values = [node.meta.get('example_value') for part in parts for node in part.graph.nodes]
        return {tuple(x.shape) for x in values if isinstance(x, torch.Tensor)}


@pytest.fixture
def recorder(monkeypatch):
    """Is the backend called 'recorder', since a config can hold only its name."""
    recorder = Recorder()
    monkeypatch.setitem(torch._dynamo.backends.registry._COMPILER_FNS, 'recorder', recorder)
    monkeypatch.setitem(torch._dynamo.backends.registry._BACKENDS, 'recorder', None)
    return recorder


def eager_and_compiled(name, backend, *options):
    whole = f'compile.backend={backend}', 'compile.fullgraph=True'  # a graph break then raises
    cfg = load_config(str(CONFIGS[name]), [*whole, *options])
    init_default_scope(cfg.default_scope)
    # In float32, BatchNorm over two pooled values amplifies the rounding. Boxes are float32.
    eager = randomise(model_of(cfg)).to(torch.float32 if name == 'det' else torch.float64)
    compiled = deepcopy(eager)
    compile_model(compiled, cfg)
    return cfg, eager, compiled


def step(cfg, model, shape=(96, 96)):
    """Return the loss and all the gradients."""
    torch.manual_seed(0)
    np.random.seed(0)  # for Mixup
    model.zero_grad()
    batch = model.data_preprocessor(task_of(cfg).random_batch(2, shape, class_count(cfg)), True)
    loss, _ = model.parse_losses(model(**batch, mode='loss'))
    loss.backward()
    return loss, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def assert_same_step(cfg, eager, compiled, shape=(96, 96)):
    (loss, gradients), (expected_loss, expected) = (step(cfg, m, shape) for m in (compiled, eager))
    torch.testing.assert_close(loss, expected_loss)
    assert relative_error(gradients, expected) < (1e-8 if expected.dtype == torch.float64 else 1e-3)
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())  # BatchNorm's statistics


@pytest.mark.parametrize(
    ('name', 'options', 'last_blocks'),
    [
        ('seg', [], ['decode_head', 'auxiliary_head']),
        ('cls', [WITH_CP], ['backbone.blocks.3', 'head']),
        pytest.param('lcfnet', [], ['neck', 'head.subnets'], marks=pytest.mark.slow),
        pytest.param('lcfnet', [WITH_CP], ['neck', 'head.subnets'], marks=pytest.mark.slow),
    ],
)
def test_each_block_is_one_graph_with_the_same_results(name, options, last_blocks, recorder):
    cfg, eager, compiled = eager_and_compiled(name, 'recorder', *options)
    for _ in range(2):
        assert_same_step(cfg, eager, compiled)
    names = [name for name, _ in blocks(compiled)]
    assert names[0] == 'backbone.stem' and names[-2:] == last_blocks
    assert len(recorder.graphs) == len(names)


@pytest.mark.slow
def test_a_detector_is_compiled_once_for_every_size(recorder):
    dense_head = 'model.rpn_head.type=RPNHead'  # ours takes its loss without calling `forward`
    cfg, eager, compiled = eager_and_compiled('det', 'recorder', WITH_CP, dense_head)
    for shape in (160, 224), (224, 160), (192, 192), (256, 288), (160, 320):
        assert_same_step(cfg, eager, compiled, shape)
    names = [name for name, _ in blocks(compiled)]
    assert names[-2:] == ['neck', 'rpn_head']
    assert len(recorder.graphs) == len(names)


@pytest.mark.slow
@pytest.mark.skipif(not torch.version.cuda, reason='needs a CUDA build of torch')
@pytest.mark.parametrize('name', ['seg', 'det', 'lcfnet'])
def test_the_gpu_kernels_break_no_graph(name, recorder, monkeypatch, request):
    monkeypatch.setenv('RDNET_MM_FAST', 'always')
    # There is no CUDA autocast without a GPU, and LCFNet's head needs it to mix dtypes.
    torch.set_default_dtype(torch.float32 if name == 'lcfnet' else torch.bfloat16)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    cfg = load_config(str(CONFIGS[name]), ['compile.backend=recorder', 'compile.fullgraph=True'])
    shapes = [(160, 224), (224, 160), (256, 256)] if name == 'det' else [(96, 96)]
    with FakeTensorMode(allow_non_fake_inputs=True), torch.device('cuda'):  # shapes, and no GPU
        model = model_of(cfg)
        compile_model(model, cfg)
        for shape in shapes:
            features = model.extract_feat(torch.empty(2, 3, *shape))
            for head in {'seg': ['decode_head', 'auxiliary_head'], 'lcfnet': ['head']}.get(
                name, []
            ):
                getattr(model, head)(features)
    assert len(recorder.graphs) == len(list(blocks(model))) - (name == 'det')
    assert name == 'lcfnet' or 'rdnet_mm.gelu_linear' in recorder.graphs[1].print_readable(False)


@pytest.mark.slow
@pytest.mark.parametrize('whole', [False, True], ids=['blocks', 'whole step'])
def test_the_heads_stay_fused(whole, recorder):
    classes, channels = 17, 32
    options = [f'model.{head}_head.num_classes={classes}' for head in ('decode', 'auxiliary')]
    cfg, eager, compiled = eager_and_compiled('seg', 'recorder', *options)
    if whole:  # as a config's own `compile` key has it
        compiled = deepcopy(eager)
        compiled.loss = torch.compile(compiled.loss, backend=recorder)
    assert_same_step(cfg, eager, compiled)
    shapes = recorder.shapes()
    assert (2, classes, 24, 24) in shapes
    assert not [shape for shape in shapes if classes in shape and shape.count(96) == 2]
    assert (2, 4 * channels, 24, 24) not in shapes  # the upsampled levels, side by side


def test_a_copy_uses_its_own_weights_and_validation_is_not_compiled(recorder):
    _, _, compiled = eager_and_compiled('cls', 'recorder')
    copy, x = deepcopy(compiled).eval(), torch.randn(1, 3, 64, 64).double()
    with torch.no_grad():
        copy.head.fc.weight.zero_()
        assert torch.equal(copy(x)[0], copy.head.fc.bias)
    assert not recorder.graphs


@pytest.mark.slow
def test_the_flag_trains_to_the_same_checkpoint(demos):
    flags = '--total-batch', 4, '--max-iters', 3, '--no-validate'
    eager = demos['cls'].train('eager', *flags)
    backend = '--cfg-options', 'compile.backend=aot_eager'
    compiled = demos['cls'].train('compiled', '--compile', *flags, *backend)
    assert 'Compiling 6 blocks' in log_of('compiled')
    torch.testing.assert_close(weights(compiled), weights(eager), rtol=1e-4, atol=1e-5)


def test_a_failure_says_how_to_go_on(demos, recorder, monkeypatch):
    def fail(*_):
        raise RuntimeError('no C++ compiler')

    monkeypatch.setattr(Recorder, '__call__', fail)
    flags = '--total-batch', 2, '--max-iters', 1, '--no-validate'
    error = demos['cls'].train_error(
        '--compile', *flags, '--cfg-options', 'compile.backend=recorder'
    )
    assert 'no C++ compiler' in error and 'Train without `--compile`' in error
    assert demos['cls'].train('run', *flags, '--resume').name == 'epoch_1.pth'
