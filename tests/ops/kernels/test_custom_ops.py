"""The kernels as torch and Triton's compiler see them. None of this needs a GPU."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from rdnet_mm.nn import RDNet
from rdnet_mm.ops import checking
from rdnet_mm.ops.registry import fast_ops
from tests.helpers import ROOT, TINY, shell

pytest.importorskip('rdnet_mm.ops.kernels', reason='needs Triton', exc_type=ImportError)
OPS = {name: op for name, op in fast_ops().items() if op.kernel_form}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **kwargs or {})


def meta_example(op):
    return op.example(checking.Example(torch.device('meta'), torch.bfloat16, large=False))


@pytest.mark.parametrize('name', OPS)
def test_a_custom_op_is_one_launch_and_nothing_else(name, monkeypatch):
    """The cost model relies on this."""
    with Recorder() as outside:
        checking.results(OPS[name].kernel_form, meta_example(OPS[name]))
    ours = [(op, args) for op, args in outside.calls if op.namespace == 'rdnet_mm']
    assert ours
    for op, args in ours:
        op_name, launches = op.overloadpacket.__name__, []
        kernels = [m for key, m in sys.modules.items() if key.startswith('rdnet_mm.ops.kernels.')]
        (module,) = (m for m in kernels if hasattr(m, op_name))
        monkeypatch.setattr(module, 'launch', lambda *_, seen=launches, **__: seen.append(1))
        with Recorder() as inside:
            getattr(module, op_name)(*args)
        assert len(launches) == 1
        assert [f for f, _ in inside.calls if not (f.is_view or 'empty' in f.__name__)] == []


@pytest.mark.parametrize('name', OPS)
def test_the_compiler_keeps_each_kernel_in_one_graph(name):
    from torch._dynamo.backends.common import aot_autograd

    def ours(ops):
        return sorted(str(op) for op in ops if getattr(op, 'namespace', '') == 'rdnet_mm')

    def keep(graph, _):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    op, targets = OPS[name], []
    with Recorder() as eager:
        checking.results(op.kernel_form, meta_example(op))
    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=keep, bw_compiler=keep)
    compiled = torch.compile(op.kernel_form, backend=backend, fullgraph=True)
    checking.results(compiled, meta_example(op))
    assert ours(targets) == ours(call for call, _ in eager.calls)


@pytest.mark.skipif(not torch.version.cuda, reason='needs a CUDA build of torch')
def test_rdnet_compiles_with_its_kernels_for_all_sizes_at_once(monkeypatch):
    monkeypatch.setenv('RDNET_MM_FAST', 'always')
    graphs = []

    def record(graph, _):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    torch.compiler.reset()
    model = RDNet(TINY, drop_path_rate=0.1)
    with FakeTensorMode():  # these tensors are on a GPU by name only, and hold no values
        state = {
            name: torch.empty(tensor.shape, dtype=torch.bfloat16, device='cuda')
            for name, tensor in model.named_parameters()
        }
        model.load_state_dict(state, assign=True)
        model = torch.compile(model, backend=record, fullgraph=True)
        for height, width in (96, 128), (160, 192), (224, 96), (128, 256):
            model(torch.empty(2, 3, height, width, dtype=torch.bfloat16, device='cuda'))
    assert len(graphs) == 2  # for the first size, and for any size
    assert graphs[1].count('rdnet_mm.gelu_linear(') == sum(TINY['depths'])


@pytest.mark.slow
def test_every_kernel_compiles_for_ampere_ada_and_hopper():
    bf16 = [(name, 'bfloat16', []) for name in OPS]
    widest = [('mix', 'bfloat16', [1640, 6560, 360]), ('layer_norm', 'float16', [2000])]
    cases = [(*case, sm) for case in bf16 for sm in (80, 89, 90)]
    cases += [(*case, 89) for case in [*widest, *((name, 'float16', []) for name in OPS)]]
    script = Path(__file__).with_name('compile_all.py')
    output = shell(sys.executable, script, json.dumps(cases), TRITON_INTERPRET=0, PYTHONPATH=ROOT)
    binaries = json.loads(output.splitlines()[-1])
    sources = ''.join(file.read_text() for file in ROOT.glob('rdnet_mm/ops/kernels/*.py'))
    for capability in 80, 89, 90:
        built = {b['kernel'] for b in binaries if b['capability'] == capability}
        assert len(built) == sources.count('@triton.jit(do_not_specialize')
    for binary in binaries:
        assert binary['shared_bytes'] <= 99 * 1024, binary  # all that Ada gives a block
        assert binary['spilled_bytes'] == 0, binary
        # The backbone's kernels are bound by memory, which they must read 16 bytes at a time.
        assert binary['wide_loads'] or binary['op'] not in ('layer_norm', 'mix', 'scale_channels')
