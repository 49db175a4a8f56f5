"""The exported graph of a classifier."""

from rdnet_mm.tasks.export import Exporter, Logits

EXPORTER = Exporter(lambda model: Logits(model, model.head))
