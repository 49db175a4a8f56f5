"""Load, save and resume checkpoints, and keep the work folder."""
