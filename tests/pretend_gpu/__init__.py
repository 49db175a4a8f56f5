"""A pretend GPU: tensors that torch takes for `cuda:0`, computed on the CPU.

CUDA's autocast lists and every `is_cuda` branch apply. Mixing devices raises, memory is counted and
can run out, and each host sync is recorded with the line that caused it. It shows that the GPU code
is right, and says nothing of its speed. It needs a CUDA build of torch, and no driver.

    python -m tests.pretend_gpu pytest -m gpu
    python -m tests.pretend_gpu rdnet-mm demo --task seg

Tests reach it through the `pretend_gpu` fixture, which gives the `Device`.
"""
