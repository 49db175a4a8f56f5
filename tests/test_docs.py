"""The manual's commands and examples."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import timm

from rdnet_mm.cfg.read import find_config
from rdnet_mm.cli import build_parser
from tests.helpers import ROOT, cli

PAGES = [ROOT / 'README.md', *sorted([*ROOT.glob('docs/*.md'), *ROOT.glob('projects/*/README.md')])]


def blocks(page, language):
    return re.findall(rf'```{language}\n(.*?)```', page.read_text(), re.DOTALL)


def commands(page):
    """The arguments of each line that reaches `rdnet-mm`, directly or through a script."""
    for line in ''.join(blocks(page, 'bash')).splitlines():
        words = [
            word for word in shlex.split(line, comments=True) if not re.match(r'[A-Z_]+=', word)
        ]
        match words:
            case ['rdnet-mm', *arguments]:
                yield arguments
            case ['python', 'tools/train.py', *arguments]:
                yield ['train', *arguments]
            case ['tools/dist_train.sh', config, _, *rest] | [
                'tools/slurm_train.sh',
                _,
                _,
                config,
                _,
                *rest,
            ]:
                yield ['train', config, *rest]
            case ['tools/dist_test.sh', config, weights, _] | [
                'tools/slurm_test.sh',
                _,
                _,
                config,
                weights,
            ]:
                yield ['test', config, weights]
            case _:
                assert words[0] in ('make', 'pip', 'python'), line


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for target, anchor in re.findall(r'\]\((?!https?:)([^)#]*)#?([^)]*)\)', page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r'^#+ (.*)', file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r'[^\w -]', '', h).lower().replace(' ', '-') for h in headings]
    for module in re.findall(r'benchmarks[./](\w+)', page.read_text()):
        assert module in ('NAME', 'configs') or (ROOT / f'benchmarks/{module}.py').exists()
    for arguments in commands(page):
        parsed = vars(build_parser().parse_args(arguments))
        name = parsed.get('config') or parsed.get('model') or parsed.get('first')
        assert not name or name.removeprefix('work_dirs/').startswith('my') or find_config(name)


@pytest.mark.slow
def test_the_walk_from_a_folder_to_onnxruntime(demos, capsys):
    """The pages that need no public data set, as written, but for one step from random weights."""
    shutil.copytree(demos['seg'].root, 'my_data')
    shutil.copytree(demos['seg'].root / 'images/val', 'photos')
    for name in 'own-data', 'predict', 'python', 'export', 'swap':
        page = ROOT / f'docs/{name}.md'
        for arguments in commands(page):
            brief = ['--pretrained', 'none', '--max-iters', 1] * (arguments[0] == 'train')
            cli(*arguments, *brief)
        capsys.readouterr()
        for code in blocks(page, 'python') * (name != 'swap'):
            exec(code, {})
            assert capsys.readouterr().out
    assert len(list(Path('results/masks').iterdir())) == 9
    assert blocks(ROOT / 'docs/swap.md', 'python') == [Path('pspnet_rdnet.py').read_text()]


def test_the_example_without_openmmlab(server, capsys):
    file = server.folder / 'naver-ai/rdnet_tiny.nv_in1k/resolve/main/model.safetensors'
    file.parent.mkdir(parents=True)
    safetensors.torch.save_file(timm.create_model('rdnet_tiny').state_dict(), file)
    (code,) = blocks(ROOT / 'docs/backbones.md', 'python')
    exec(code, {})
    assert 'into RDNet-T' in capsys.readouterr().out
