"""Each runtime as a function from an ONNX file to a function from images to NumPy outputs."""

from rdnet_mm.analysis.exported import onnx_session


def in_onnxruntime(path):
    session = onnx_session(str(path))
    return lambda images: session.run(None, {'images': images.numpy()})


def in_openvino(path):
    import openvino

    # On a CPU that has bfloat16, that would be the default.
    settings = {'INFERENCE_PRECISION_HINT': 'f32', 'INFERENCE_NUM_THREADS': 1}
    compiled = openvino.compile_model(path, 'CPU', settings | {'ENABLE_CPU_PINNING': False})
    return lambda images: compiled(images.numpy(), share_outputs=True).to_tuple()


RUNTIMES = {'onnxruntime': in_onnxruntime, 'OpenVINO': in_openvino}
