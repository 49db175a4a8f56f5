"""Lets `mmpretrain.get_model` and its inferencers find the shipped classifiers by name."""

from mmpretrain.apis import ModelHub

from rdnet_mm.weights.zoo import METAFILE

ModelHub.register_model_index(METAFILE)
