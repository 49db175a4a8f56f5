"""Run pytest, rdnet-mm or a script on the pretend GPU."""

import argparse
import runpy
import sys

from tests.pretend_gpu import runtime
from tests.pretend_gpu.device import DEVICE

MODULES = {'pytest': 'pytest', 'rdnet-mm': 'rdnet_mm'}


def main():
    parser = argparse.ArgumentParser('python -m tests.pretend_gpu', description=__doc__)
    add = parser.add_argument
    add('--float16', action='store_true', help='be a GPU that has no bfloat16')
    add('--old-fused-rule', action='store_true', help='check fused Adam as torch 2.1 to 2.4 do')
    add('--syncs', action='store_true', help='list where the host waited most often')
    add('--required', action='store_true', help='fail, not skip, on a torch that it does not fit')
    add('program', help='pytest, rdnet-mm or a Python file')
    add('arguments', nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if reason := runtime.misfit():
        print(f'{"error" if args.required else "skipped"}: {reason}', file=sys.stderr)
        sys.exit(int(args.required))
    runtime.install()
    DEVICE.old_fused_rule = args.old_fused_rule
    if args.float16:
        DEVICE.capability = (7, 5)
    sys.argv = [args.program, *args.arguments]
    try:
        if args.program in MODULES:
            runpy.run_module(MODULES[args.program], run_name='__main__')
        else:
            runpy.run_path(args.program, run_name='__main__')
    finally:
        for (reason, place), count in DEVICE.syncs.most_common(20 if args.syncs else 0):
            print(f'{count:7} syncs: {reason} at {place}')


if __name__ == '__main__':
    main()
