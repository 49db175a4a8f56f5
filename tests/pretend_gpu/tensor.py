"""The tensor that claims to be on `cuda:0`, and the path that each of its operators takes."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

from tests.pretend_gpu import rules
from tests.pretend_gpu.device import DEVICE

CUDA, CPU = torch.device('cuda', 0), torch.device('cpu')


class GpuTensor(torch.Tensor):
    """Has the shape, strides and dtype of `inner`, the CPU tensor that holds its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        DEVICE.allocate(inner)
        self = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=CUDA
        )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.inner = other.inner

    def __repr__(self):
        return f'GpuTensor({self.inner!r})'

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update({key: value for key, value in vars(self).items() if key != 'inner'})
        return memo.setdefault(id(self), copy)

    def __reduce_ex__(self, protocol):
        return self.inner.__reduce_ex__(protocol)

    def data_ptr(self):
        return self.inner.data_ptr()

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")


class Factories(TorchDispatchMode):
    """Catches what makes a device tensor from none: factories, and copies to the device."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


def tensors_in(tree):
    return [x for x in tree_flatten(tree)[0] if isinstance(x, torch.Tensor)]


def dispatch(op, args, kwargs):
    name = op.overloadpacket.__name__
    if name in ('_pin_memory', 'is_pinned'):  # pinning needs a driver, and changes no value
        return args[0].clone() if name == '_pin_memory' else False
    if kwargs.get('pin_memory'):
        kwargs = {**kwargs, 'pin_memory': False}
    tensors = tensors_in((args, kwargs))
    wrappers = {id(x.inner): x for x in tensors if isinstance(x, GpuTensor)}
    target = kwargs.get('device', args[1] if op is torch.ops.aten.to.device else None)
    to_device = bool(wrappers) if target is None else target.type == 'cuda'
    if not wrappers and not to_device:
        return op(*args, **kwargs)
    if torch.is_inference_mode_enabled() and op._can_decompose():
        with Factories():  # without autograd, composite operators arrive whole
            return op.decompose(*args, **kwargs)

    if wrappers:
        rules.check(op, name, args, tensors)
    direction, blocks = rules.transfer(name, args, kwargs, to_device) or (None, False)
    reason = direction if blocks else rules.reason_to_wait(op, name, args, kwargs)

    args, kwargs = tree_map_only(GpuTensor, lambda x: x.inner, (args, kwargs))
    if target is not None and to_device:
        kwargs['device'] = CPU
    with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
        if reason:
            DEVICE.wait(reason)
        result = DEVICE.compute(op, name, args, kwargs)
        if direction == 'to host' and not blocks:
            DEVICE.start_download(result)

    def wrap(x):
        if op._schema.is_mutable and id(x) in wrappers:
            return _follow_shape(wrappers[id(x)])
        return GpuTensor(x) if to_device and direction != 'to host' else x

    # A view is an inference tensor if its base is, whatever the mode.
    inference = tensors[0].is_inference() if op.is_view else torch.is_inference_mode_enabled()
    if inference == torch.is_inference_mode_enabled():
        wrapped = tree_map_only(torch.Tensor, wrap, result)
    else:
        with torch.inference_mode(inference):
            wrapped = tree_map_only(torch.Tensor, wrap, result)
    for observe in DEVICE.observers:
        observe(op, args, kwargs, result, reason)
    return wrapped


def _follow_shape(wrapper):
    """Keep up with an operator that changed the inner tensor's shape in place."""
    inner = wrapper.inner
    if (wrapper.shape, wrapper.stride()) != (inner.shape, inner.stride()):
        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            wrapper.data = GpuTensor(inner)
    return wrapper
