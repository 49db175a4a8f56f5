"""mmpretrain's `PreciseBNHook`, for a training loader that loads whole steps."""

from mmengine.registry import DATA_SAMPLERS, HOOKS
from mmengine.runner import Runner
from mmpretrain.engine.hooks import precise_bn_hook

from rdnet_mm.engine.training.loader import TrainLoader


@HOOKS.register_module()
class MicroBatchPreciseBNHook(precise_bn_hook.PreciseBNHook):
    """Measures the statistics on micro-batches, which are what BatchNorm sees in training.

    It has a sampler of its own, so it takes no images away from training, and a resume is exact.
    """

    def _perform_precise_bn(self, runner: Runner) -> None:
        loop = runner.train_loop
        if not isinstance(loop.dataloader, TrainLoader):
            return super()._perform_precise_bn(runner)
        loader = loop.dataloader
        size = loop.plan.largest if loop.plan else runner.cfg.train_dataloader.batch_size
        sampler = DATA_SAMPLERS.build(
            runner.cfg.train_dataloader.sampler,
            default_args={
                'dataset': loader.dataset,
                'seed': runner.seed if loop.by_epoch else runner.seed + runner.iter,
            },
        )
        sampler.set_epoch(runner.epoch)
        runner.logger.info(f'Measuring BatchNorm statistics on {self.num_samples} images')
        batches = loader.with_batches(sampler, size, key=runner.iter)
        precise_bn_hook.update_bn_stats(runner.model, batches, self.num_samples, runner.logger)
