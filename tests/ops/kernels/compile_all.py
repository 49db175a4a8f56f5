"""Compile every kernel for GPUs that are not there, and print what each needs, as JSON.

It runs in a process of its own, because Triton chooses between its compiler and its interpreter
when a kernel is defined.
"""

import json
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from torch.utils._pytree import tree_map
from triton.backends.compiler import GPUTarget

import rdnet_mm.ops.kernels
from rdnet_mm.ops import checking
from rdnet_mm.ops.registry import fast_ops


def launches(op, dtype, variant):
    """The launches of `op`'s forward and backward pass, found on meta tensors."""
    found = []
    for file in Path(rdnet_mm.ops.kernels.__file__).parent.glob('[a-z]*.py'):
        module = import_module(f'rdnet_mm.ops.kernels.{file.stem}')
        module.launch = lambda kernel, _, *args, **options: found.append((kernel, args, options))
    args = op.example(checking.Example(torch.device('meta'), dtype, large=False), *variant)
    checking.results(op.kernel_form, args)
    return found


def compiled(kernel, args, options, capability):
    target = GPUTarget('cuda', capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: capability,  # which keeps each target's binaries apart
            get_current_stream=lambda device: 0,
        )
    )
    args = tree_map(lambda x: x.dtype if isinstance(x, torch.Tensor) else x, args)
    return kernel.warmup(*args, grid=(1,), **options)


def spilled_bytes(binary):
    """The stack of each thread, which holds what did not fit into its registers."""
    with NamedTemporaryFile(suffix='.cubin', buffering=0) as file:
        file.write(binary.asm['cubin'])
        command = triton.knobs.nvidia.cuobjdump.path, '-res-usage', file.name
        return int(re.search(r'STACK:(\d+)', subprocess.check_output(command, text=True))[1])


def main(cases):
    for name, dtype, variant, capability in cases:
        for kernel, *launch in launches(fast_ops()[name], getattr(torch, dtype), variant):
            binary = compiled(kernel, *launch, capability)
            yield {
                'op': name,
                'kernel': f'{kernel.fn.__module__}.{kernel.fn.__name__}',
                'capability': capability,
                'shared_bytes': binary.metadata.shared,
                'spilled_bytes': spilled_bytes(binary),
                'wide_loads': any(
                    mark in binary.asm['ptx'] for mark in ('ld.global.v4', 'cp.async.cg')
                ),
            }


if __name__ == '__main__':
    print(json.dumps(list(main(json.loads(sys.argv[1])))))
