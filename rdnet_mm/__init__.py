"""RDNet and LCFNet for OpenMMLab. Import `rdnet_mm.plugin` to register them."""

__version__ = '0.1.0'
