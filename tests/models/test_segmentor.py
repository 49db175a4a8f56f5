from copy import deepcopy

import pytest
import torch

from rdnet_mm.analysis.cost import peak_bytes
from rdnet_mm.tasks import task_named
from tests.models.test_whole_models import pair, upernet


@pytest.mark.gpu
@pytest.mark.parametrize('half', [False, True])
def test_sliding_windows_take_no_more_gpu_memory_than_stock(half):
    cfg = upernet()
    cfg.model.test_cfg.update(crop_size=(192, 192), stride=(128, 128))
    x = torch.randn(1, 3, 192, 320, device='cuda')
    samples = task_named('seg').random_batch(1, (192, 320), 5)['data_samples']
    del samples[0].gt_sem_seg
    ours, stock = (model.cuda().eval() for model in pair(cfg))
    with torch.no_grad(), torch.autocast('cuda', torch.bfloat16, half):
        ours.predict(x, deepcopy(samples))  # on a real GPU, this checks the kernels
        peaks = [
            peak_bytes(lambda model=model: model.predict(x, deepcopy(samples)), x.device)
            for model in (ours, stock)
        ]
    assert peaks[0] <= peaks[1]
