"""The optimizer wrapper, and layer-wise learning rate decay."""
