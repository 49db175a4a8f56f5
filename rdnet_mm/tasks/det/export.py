"""The exported graph of a detector."""

from rdnet_mm.tasks.export import Exporter

EXPORTER = Exporter()
