"""CLIP with RDNet as its image tower."""
