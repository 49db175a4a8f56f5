"""Check this install and device: the versions, and each fast path against its reference."""

import os
import platform
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from rdnet_mm import __version__
from rdnet_mm.cli.common import load_plugin

PACKAGES = (
    *('torch', 'torchvision', 'triton', 'numpy', 'timm'),
    *('mmengine', 'mmcv', 'mmcv-lite', 'mmpretrain', 'mmsegmentation', 'mmdet'),
)


def add_arguments(parser: ArgumentParser) -> None:
    """`doctor` takes no arguments."""


def run(args: Namespace) -> None:
    import torch

    from rdnet_mm.analysis.cost import hardware
    from rdnet_mm.analysis.fast_paths import check_fast_paths
    from rdnet_mm.ops.dispatch import fast_mode, training_dtype

    device = torch.device('cuda', 0) if torch.cuda.is_available() else torch.device('cpu')
    dtype, described = training_dtype(device.type), hardware(device)
    if device.type == 'cuda':
        major, minor = torch.cuda.get_device_capability(device)
        described = f'{torch.cuda.device_count()} × {described}, sm_{major}{minor}'
    import_problems = list(_import_problems())
    facts = {
        'rdnet-mm': __version__,
        'Python': f'{platform.python_version()} on {platform.platform()}',
        **dict(_versions()),
        'CUDA': torch.version.cuda or 'not in this build of torch',
        'C compiler': os.environ.get('CC') or shutil.which('gcc') or shutil.which('clang'),
        'Device': described,
        'Precision': dtype,
        'RDNET_MM_FAST': fast_mode(),
        'Toolboxes': '\n'.join(import_problems) or 'all that are installed can be imported',
    }
    print('```text')
    for name, value in facts.items():
        print(f'{name:16}{value or "not found"}', flush=True)
    print(f'\n{"Fast path":24}{"Form":8}{"Error":>8}{"ms":>9}{"Replaces":>11}{"ms":>9}  Result')
    healthy = not import_problems
    for row in check_fast_paths(device, dtype):
        healthy &= row.is_safe
        print(row, flush=True)
    print('```')
    if not healthy:
        sys.exit(1)


def _versions() -> Iterator[tuple[str, str]]:
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            yield package, version(package)


def _import_problems() -> Iterator[str]:
    """Why the plugin or an installed toolbox does not import. The report goes on regardless."""
    try:
        load_plugin()
        from rdnet_mm.compat.packages import TOOLBOXES, require_toolbox

        for toolbox in filter(find_spec, TOOLBOXES):
            require_toolbox(toolbox)
    except Exception as error:
        yield f'{type(error).__name__}: {error}'
