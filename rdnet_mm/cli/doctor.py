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
from typing import TYPE_CHECKING

from rdnet_mm import __version__
from rdnet_mm.cli.common import load_plugin

if TYPE_CHECKING:
    from rdnet_mm.ops.checking import Verdict

PACKAGES = (
    *('torch', 'torchvision', 'triton', 'numpy', 'timm'),
    *('mmengine', 'mmcv', 'mmcv-lite', 'mmpretrain', 'mmsegmentation', 'mmdet'),
)


def add_arguments(parser: ArgumentParser) -> None:
    """`doctor` takes no arguments."""


def run(args: Namespace) -> None:
    import torch

    from rdnet_mm.analysis.cost import hardware
    from rdnet_mm.ops.checking import check, check_kernel
    from rdnet_mm.ops.dispatch import fast_mode, training_dtype
    from rdnet_mm.ops.registry import fast_ops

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
    wrong = 'WRONG: it {}. Set RDNET_MM_FAST=never, and please report this'
    for name, op in fast_ops().items():
        verdict = check(op, op.torch_form, op.reference, device, dtype)
        _print_row(name, 'torch', 'reference', verdict, wrong)
        healthy &= not verdict.problem
        # A faulty kernel is not a failure, because the torch form runs in its place.
        if op.kernel_form and device.type == 'cuda' and dtype in op.dtypes:
            _print_row(name, 'Triton', 'torch', check_kernel(op, device, dtype), 'not used: it {}')
    print('```')
    if not healthy:
        sys.exit(1)


def _print_row(name: str, form: str, rival: str, verdict: 'Verdict', failure: str) -> None:
    times = verdict.seconds, verdict.rival_seconds
    own, other = ('' if seconds is None else f'{1e3 * seconds:.2f}' for seconds in times)
    error = '' if verdict.error is None else f'{verdict.error:.0e}'
    result = failure.format(verdict.problem) if verdict.problem else 'ok'
    print(f'{name:24}{form:8}{error:>8}{own:>9}{rival:>11}{other:>9}  {result}', flush=True)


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
