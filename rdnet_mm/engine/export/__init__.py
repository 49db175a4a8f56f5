"""Write a trained model as ONNX, as a `torch.export` program, or as slim weights."""
