"""Tensor functions. Each fast path is in one file with the plain reference that it must match."""
