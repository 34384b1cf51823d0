"""Host tensors that say they are on a GPU, and whose operations queue on the machine's streams."""

import functools

import torch
from torch.utils import _device, dlpack
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_FACTORIES = ["arange", "empty", "full", "ones", "rand", "randint", "randn", "randperm", "tensor", "zeros"]
_METADATA = {"__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "numel"}
_plain = torch._C.DisableTorchFunctionSubclass


def blocks_the_host(func, args):
    """Return whether the host has to see the device's data to finish an operation."""
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))


def _mapped(function, thing):
    """Apply a function to the tensors in some arguments. torch's pytrees are several times slower."""
    if isinstance(thing, torch.Tensor):
        return function(thing)
    if isinstance(thing, dict):
        return {key: _mapped(function, value) for key, value in thing.items()}
    return (
        type(thing)([_mapped(function, each) for each in thing]) if isinstance(thing, list | tuple) else thing
    )


def tensors_in(*things):
    found = []
    _mapped(lambda tensor: found.append(tensor) or tensor, things)
    return found


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # skipping it means importing it, which takes seconds


class DeviceTensor(torch.Tensor):
    machine = None

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with _plain():
            if func.__name__ in _METADATA:
                return func(*args, **(kwargs or {}))
            with _Queue():
                result = func(*args, **(kwargs or {}))
            return _mapped(_marked, result)

    is_cuda = property(lambda self: True)
    is_cpu = property(lambda self: False)
    device = property(lambda self: torch.device("cuda", _allocation(self).stream.index))

    def record_stream(self, stream):
        if stream is not _allocation(self).stream:
            _allocation(self).shared.add(stream)

    def cpu(self):
        return self.to("cpu")

    def tolist(self):
        DeviceTensor.machine.current_stream(self.device).synchronize()
        _allocation(self).check()
        with _plain():
            return torch._C.TensorBase.tolist(self)

    def numpy(self):
        raise TypeError("can't convert a cuda tensor to numpy")

    def __reduce_ex__(self, protocol):
        raise AssertionError("a CUDA tensor was pickled, which multiprocessing would share by IPC")

    def __repr__(self):
        return f"<{self.dtype} {list(self.shape)} on {self.device}>"


def _allocation(tensor):
    with _plain():
        return DeviceTensor.machine.allocations.get(tensor.untyped_storage().data_ptr())


def _marked(tensor):
    plain = not isinstance(tensor, DeviceTensor)
    return tensor.as_subclass(DeviceTensor) if plain and _allocation(tensor) else tensor


def _over(storage, shape, dtype, offset=0, strides=()):
    return aten.empty.memory_format([0], dtype=dtype).set_(storage, offset, shape, strides)


def _allocate(like, index):
    with _plain():
        return _over(DeviceTensor.machine.allocate(like.nbytes, index), like.shape, like.dtype)


def _submit(stream, work, *arguments):
    """Queue `work`. Like a GPU, it knows only addresses, and keeps no device tensor alive."""
    used = []

    def alias(tensor):
        if not (allocation := _allocation(tensor)):
            return tensor
        used.append(allocation)
        storage = torch.from_numpy(allocation.bytes).untyped_storage()
        return _over(storage, tensor.shape, tensor.dtype, tensor.storage_offset(), tensor.stride())

    def run():
        for allocation in used:
            allocation.check()
        work(*aliases)

    with _plain():
        aliases = _mapped(alias, arguments)
    stream.submit(run)


def _copy(target, source, non_blocking=False):
    machine, ends = DeviceTensor.machine, (target, source)
    streams = [machine.current_stream(found.stream.index) for found in map(_allocation, ends) if found]
    stream, other = streams[-1], streams[0]
    if other is not stream:
        stream.wait_stream(other)
    _submit(stream, lambda into, data: into.copy_(data.detach()), target, source)
    if other is not stream:
        other.wait_stream(stream)
    if not all(_allocation(end) or (non_blocking and machine.is_pinned(end)) for end in ends):
        stream.synchronize()
    return target


def _store(outputs, results):
    for output, result in zip(tensors_in(outputs), tensors_in(results), strict=True):
        output.copy_(result)


class _Queue(Mode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        places = [_allocation(each) for each in tensors_in(args, kwargs) if each.dim() or _allocation(each)]
        if func.is_view or not any(places):
            return func(*args, **kwargs)
        if func is aten.copy_.default:
            return _copy(*args, **kwargs)
        indices = {place and place.stream.index for place in places}
        if len(indices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        stream = DeviceTensor.machine.current_stream(indices.pop())
        if func._schema.is_mutable:
            _submit(stream, lambda args, kwargs: func(*args, **kwargs), args, kwargs)
            return kwargs.get("out", args[0])
        if blocks_the_host(func, args):
            stream.synchronize()
            shapes = func(*args, **kwargs)
        else:
            blank_args, blank_kwargs = _mapped(torch.zeros_like, (args, kwargs))
            shapes = func(*blank_args, **blank_kwargs)
        outputs = _mapped(lambda like: _allocate(like, stream.index), shapes)
        _submit(stream, lambda into, args, kwargs: _store(into, func(*args, **kwargs)), outputs, args, kwargs)
        return outputs


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "cuda":
        device = torch.device("cuda", DeviceTensor.machine.index_of(device))
    device, dtype = device or tensor.device, dtype or tensor.dtype
    if "cuda" not in (device.type, tensor.device.type):
        return torch._C.TensorBase.to(tensor, *args, copy=copy, **kwargs)
    if device == tensor.device:
        return aten._to_copy(tensor, dtype=dtype) if copy or dtype != tensor.dtype else tensor
    moved = aten.empty.memory_format(tensor.shape, dtype=dtype)
    if device.type == "cuda":
        moved = _allocate(moved, device.index)
    return _marked(_copy(moved, tensor, non_blocking))


def _factory(name, make, *args, device=None, pin_memory=False, **kwargs):
    machine = DeviceTensor.machine
    device = _device.CURRENT_DEVICE if device is None else device  # which set_default_device sets
    on_host = device is None or torch.device(device).type != "cuda"
    if on_host and not pin_memory:
        return make(*args, device=device, **kwargs)
    if kwargs.pop("requires_grad", False):
        return _factory(name, make, *args, device=device, pin_memory=pin_memory, **kwargs).requires_grad_()
    values = make(*args, device="cpu", **kwargs)
    if pin_memory:
        if not on_host:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        return _over(machine.allocate_pinned(values.nbytes), values.shape, values.dtype)
    if name == "tensor":
        return values.to(device)
    made = _allocate(values, machine.index_of(device))
    if name != "empty":
        _submit(machine.current_stream(device), lambda into: into.copy_(values), made)
    return _marked(made)


def _from_dlpack(real, array):
    return array.tensor if hasattr(array, "tensor") else real(array)


def install(monkeypatch, machine):
    monkeypatch.setattr(DeviceTensor, "machine", machine)
    _device._device_constructors()  # torch caches this list, which must hold the real functions
    for name in _FACTORIES:
        monkeypatch.setattr(torch, name, functools.partial(_factory, name, getattr(torch, name)))
    monkeypatch.setattr(torch.Tensor, "to", _to)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor.to("cuda"))
    for owner in (torch, dlpack):
        monkeypatch.setattr(owner, "from_dlpack", functools.partial(_from_dlpack, owner.from_dlpack))
