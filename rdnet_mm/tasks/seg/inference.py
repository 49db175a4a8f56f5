"""Label an image from its logits piece by piece, so that they are never all held at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.model import is_model_wrapper
from mmengine.structures import PixelData
from torch import Tensor

from rdnet_mm.data.labels import Labels
from rdnet_mm.data.tiles import Pieces, Shape, Tiles, Window, average_logits, label_type, shape_of
from rdnet_mm.ops.dispatch import upcast
from rdnet_mm.ops.upsample_argmax import argmax, resized_rows, summed_loss
from rdnet_mm.tasks.inference import Inference, TiledImage, test_settings


class SegInference(Inference):
    def tiles(self, cfg: Config) -> Tiles | None:
        settings = test_settings(cfg)
        return Tiles.read(settings) if settings.get('mode') == 'slide' else None

    def step(self, model: Any, batch: Any, mode: str, tiles: Tiles | None) -> Sequence[Any]:
        from rdnet_mm.models.segmentor import FusedEncoderDecoder

        segmentor = model.module if is_model_wrapper(model) else model
        if type(segmentor) is FusedEncoderDecoder and self.tiles_match_test(segmentor):
            samples, shape = batch['data_samples'], tuple(batch['inputs'][0].shape[1:])
            unresized = all(tuple(sample.ori_shape) == shape for sample in samples)
            if tiles and unresized and not segmentor.keeps_logits(samples):
                images = zip(batch['inputs'], samples, strict=True)
                return [_score_tiles(segmentor, tiles, *image) for image in images]
        return super().step(model, batch, mode, tiles)

    def predict(self, model: Any, batch: Any, probabilities: bool) -> list[Labels] | None:
        from rdnet_mm.models.segmentor import unpadded

        if not _predicts_as_usual(model):
            return None
        data = model.data_preprocessor(batch, False)
        samples, results = data['data_samples'], []
        every = model.inference(data['inputs'], [sample.metainfo for sample in samples])
        for logits, sample in zip(every, samples, strict=True):
            shape = tuple(sample.ori_shape)
            strips = resized_rows(unpadded(logits, sample), shape, model.align_corners)
            pieces = (((rows, slice(None)), scores) for rows, scores in strips)
            results.append(_labels(model, shape, pieces, probabilities))
        return results

    def tiles_match_test(self, model: Any) -> bool:
        # A preprocessor that pads the whole image moves the last windows.
        return _predicts_as_usual(model) and not model.data_preprocessor.test_cfg

    def predict_tiles(self, model: Any, image: TiledImage, probabilities: bool) -> Labels:
        return _labels(model, image.shape, _tiled_logits(model, image), probabilities)


def _predicts_as_usual(model: Any) -> bool:
    """Whether the model is an `EncoderDecoder` with no inference of its own for us to bypass."""
    names = 'predict', 'inference', 'slide_inference', 'postprocess_result'
    owners = {
        getattr(getattr(model, name, None), '__qualname__', '').split('.')[0] for name in names
    }
    return owners <= {'BaseSegmentor', 'EncoderDecoder', 'FusedEncoderDecoder'}


def _tiled_logits(model: Any, image: TiledImage) -> Pieces:
    from rdnet_mm.models.segmentor import unpadded

    def logits_of(window: Window) -> Tensor:
        data = model.data_preprocessor(pseudo_collate([image.prepare(window)]), False)
        inputs, (sample,) = data['inputs'], data['data_samples']
        meta = sample.metainfo | {'img_shape': inputs.shape[2:]}
        logits = unpadded(upcast(model.encode_decode(inputs, [meta])), sample)
        if logits.shape[2:] != (size := shape_of(window)):
            logits = F.interpolate(logits, size, mode='bilinear', align_corners=model.align_corners)
        return logits[0].permute(1, 2, 0)

    def zeros(shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, device=model.data_preprocessor.device)

    return average_logits(image.tiles, image.shape, model.out_channels, logits_of, zeros)


def _score_tiles(model: Any, tiles: Tiles, pixels: Tensor, sample: Any) -> Any:
    """The sample as `FusedEncoderDecoder.predict` would leave it."""
    shape, device = tuple(sample.ori_shape), model.data_preprocessor.device
    image = TiledImage.of(pixels, sample, tiles)
    sample = sample.to(device)
    labels, losses = torch.empty(shape, dtype=torch.long, device=device), []
    truth = model.scored_truth(sample, device)
    for window, logits in _tiled_logits(model, image):
        labels[window] = argmax(logits)
        if truth is not None:
            losses.append(summed_loss(logits, truth[window]))
    sample.pred_sem_seg = PixelData(data=labels[None])
    if losses:
        sample.summed_loss = torch.stack(losses).sum()
    return sample


def _labels(model: Any, shape: Shape, pieces: Pieces, probabilities: bool) -> Labels:
    binary, classes = model.out_channels == 1, max(model.out_channels, 2)
    pixels = np.empty(shape, label_type(classes))
    shares = np.empty((*shape, classes), np.float32) if probabilities else None
    for window, logits in pieces:
        labels = (
            logits[..., 0].sigmoid() > model.decode_head.threshold if binary else argmax(logits)
        )
        pixels[window] = labels.cpu().numpy()
        if shares is not None:
            # A sigmoid is a softmax against a logit of 0.
            shares[window] = F.pad(logits, (int(binary), 0)).softmax(dim=2).cpu().numpy()
    return Labels(pixels, probabilities=None if shares is None else shares.transpose(2, 0, 1))
