"""Tensor functions for two-stage detectors."""
