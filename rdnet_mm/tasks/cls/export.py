"""The exported graph of a classifier."""

from rdnet_mm.tasks.export import Exporter

EXPORTER = Exporter('head')
