"""The host syncs of one training step. Each leaves the GPU idle until Python has caught up."""

from collections import Counter

import pytest
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from tests.helpers import TASKS
from tests.pretend_gpu.device import DEVICE

#: For a batch of two images, by the file that causes them.
EXPECTED = {
    'seg': {
        'mmseg/models/data_preprocessor.py': 2,  # BGR to RGB, for each image
        'engine/training/guard.py': 1,  # all the figures that the log and the guard need
    },
    'det': {
        'rdnet_mm/models/rpn_head.py': 1,  # how many proposals NMS kept
        'rdnet_mm/models/roi_targets.py': 1,  # which RoIs were sampled
        'engine/training/guard.py': 1,
    },
    'cls': {
        'models/utils/data_preprocessor.py': 1,  # mmpretrain's
        'utils/batch_augments/mixup.py': 2,
        'engine/training/guard.py': 1,
    },
}


@HOOKS.register_module(force=True)
class CountSyncs(Hook):
    """Leaves those of the last step in `syncs`. The first step also fills caches."""

    priority = 'HIGHEST'  # before the last checkpoint is saved
    syncs = None

    def before_train_iter(self, runner, **_):
        self.before = DEVICE.syncs.copy()

    def after_train_iter(self, runner, **_):
        CountSyncs.syncs = DEVICE.syncs - self.before


@pytest.mark.gpu
@pytest.mark.parametrize('capability', [(9, 0), (7, 5)], ids=['bfloat16', 'float16'])
@pytest.mark.parametrize('task', TASKS)
def test_the_syncs_of_a_step(demos, task, capability, pretend_gpu):
    pretend_gpu.capability = capability
    hook = '--cfg-options', 'default_hooks.syncs.type=CountSyncs'
    demos[task].train('run', '--total-batch', 2, '--max-iters', 2, '--no-validate', *hook)
    by_file = Counter(place.partition(':')[0] for _, place in CountSyncs.syncs.elements())
    assert by_file == EXPECTED[task], CountSyncs.syncs
