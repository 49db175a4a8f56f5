"""Tensor functions. Each fast path stands beside the plain reference that it equals."""
