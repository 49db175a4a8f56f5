"""A Wasserstein GAN with a residual or a dense generator."""
