"""What never losing a run costs: time in each step, memory over many, and time to resume late."""

import resource
import tempfile
import time
from pathlib import Path

import torch
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.optim import build_optim_wrapper

from rdnet_mm.analysis import cost
from rdnet_mm.cfg.overrides import set_data_root
from rdnet_mm.cli.common import build_runner, load_config
from rdnet_mm.compat.noise import quiet
from rdnet_mm.data.randomness import reseed
from rdnet_mm.data.shapes import write_dataset
from rdnet_mm.engine.build import class_count, model_of
from rdnet_mm.engine.training.guard import StepGuard
from rdnet_mm.tasks import task_of
from rdnet_mm.weights.zoo import CONFIG_DIR


def share_of_a_step(name, count, side):
    cfg, device = load_config(name), torch.device(get_device())
    model = model_of(cfg).to(device)
    optimizer, guard = build_optim_wrapper(model, cfg.optim_wrapper), StepGuard(model)

    def step():
        batch = task_of(cfg).random_batch(count, (side, side), class_count(cfg))
        with optimizer.micro_batch(1.0, last=True):
            logs.update(model.train_step(batch, optimizer))
        optimizer.step()

    def safety():
        for place in range(count + 1):
            reseed(0, place)
        guard.before_step()
        guard.read(logs, [0, 0], may_overflow=False)

    logs = {}
    whole, extra = cost.median_seconds([step, safety], device, repeats=2)
    return f'{name}: {extra * 1e3:.0f} ms in a step of {whole:.2f} s ({extra / whole:.2%})'


class Probe(Hook):
    def __init__(self):
        self.first_step, self.resident = None, []

    def after_train_iter(self, runner, **_):
        self.first_step = self.first_step or time.perf_counter()
        pages = int(Path('/proc/self/statm').read_text().split()[1])
        self.resident.append(pages * resource.getpagesize() >> 20)


def train(folder, *options):
    """Returns the seconds to the first step, and the resident MiB after each step."""
    start, probe = time.perf_counter(), Probe()
    cfg = load_config(str(CONFIG_DIR / 'demo/seg.py'), ['total_batch=2', *options])
    cfg.work_dir = str(folder / 'run')
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    set_data_root(cfg, str(folder))
    runner = build_runner(cfg, ['train'])
    runner.register_hook(probe)
    runner.train()
    return probe.first_step - start, probe.resident


def resume_at(folder, step):
    """The seconds to the first step, from a checkpoint that has been moved on to `step`."""
    train(folder, 'max_steps=1')
    checkpoint = torch.load(folder / 'run/iter_1.pth', weights_only=True)
    checkpoint['meta']['iter'], checkpoint['meta']['run']['steps'] = step, step + 1
    checkpoint['param_schedulers'] = []
    checkpoint['meta']['run']['param_scheduler'] = '[]'
    torch.save(checkpoint, folder / 'moved.pth')
    options = 'resume=True', f'load_from={folder / "moved.pth"}', 'param_scheduler=[]'
    return train(folder, f'max_steps={step + 1}', *options)[0]


def main():
    with tempfile.TemporaryDirectory() as temporary, quiet():
        folder = Path(temporary)
        write_dataset('seg', folder, train=200, val=1)
        lines = [
            share_of_a_step('upernet_rdnet_t_ade20k', 2, 512),
            share_of_a_step('lcfnet_s_in1k', 8, 224),
        ]
        resident = train(folder, 'max_steps=2000')[1]
        lines.append(
            f'Resident MiB at steps 200, 1000, 2000: {[resident[i - 1] for i in (200, 1000, 2000)]}'
        )
        lines += [f'Resume at step {s:,}: {resume_at(folder, s):.2f} s' for s in (10, 150_000)]
    print(*lines, sep='\n')


if __name__ == '__main__':
    main()
