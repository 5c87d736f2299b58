"""A second device, `gpu`, for a machine with none. Importing this changes torch for good, so only subprocesses do.

Its tensors hold CPU tensors. Like a real one it refuses to mix with the CPU or with NumPy, has a generator of its own,
and makes the host wait for each value that it hands back. `backend.waits` counts those, and `backend.sent` lists the
bytes of each copy to the device.
"""

import torch
from torch._decomp.decompositions import lstm_impl
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
TRANSFERS = {aten._to_copy, aten.to, aten.copy_, aten._has_compatible_shallow_copy_type}
READS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.equal}


class Backend(backend_registration._DummyBackendModule):
    waits, sent, state = 0, [], torch.get_rng_state()

    def manual_seed_all(self, seed):
        self.state = torch.Generator().manual_seed(seed + 1).get_state()

    def get_rng_state(self, device=None):
        return self.state

    def set_rng_state(self, state, device=None):
        self.state = state


backend = Backend()
backend_registration._setup_privateuseone_for_python_backend("gpu", backend)
GPU = torch.device("gpu", 0)
torch._VF.lstm = lstm_impl  # in plain operations: off the CPU, torch would ask for a fused kernel


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        with torch.inference_mode(inner.is_inference()):
            self = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device=GPU)
        self.inner = inner
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})

    def __reduce_ex__(self, protocol):  # as a real one, it comes back on the CPU under map_location
        return self.inner.__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert a gpu tensor to numpy")
        return self.detach().cpu().numpy()


def flat(values):
    """An operator's arguments nest only once. Torch's own pytrees would take half of the time."""
    return [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]


def to_each(function, value):
    return type(value)(map(function, value)) if isinstance(value, list | tuple) else function(value)


def dispatch(func, args, kwargs):
    leaves = flat([*args, *kwargs.values()])
    ours = {id(x.inner): x for x in leaves if isinstance(x, OnDevice)}
    target = next((x for x in leaves if isinstance(x, torch.device)), None)
    if not ours and (target is None or target.type != "gpu"):
        return func(*args, **kwargs)
    checked = leaves
    if func.overloadpacket in (aten.index, aten.index_put_, aten.index_put) and isinstance(args[0], OnDevice):
        checked = flat(args[2:])  # indices may be on the host
    on_host = [x for x in checked if isinstance(x, torch.Tensor) and not isinstance(x, OnDevice) and x.ndim]
    if ours and on_host and func.overloadpacket not in TRANSFERS:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
    to_host = target is not None and target.type == "cpu"
    if func.overloadpacket is aten.copy_:
        to_host = not isinstance(args[0], OnDevice)
    if not to_host:  # indices on the host are copied too
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        backend.sent += [x.nbytes for x in tensors if not isinstance(x, OnDevice) and x.ndim]
    is_masked = func.overloadpacket is aten.index and any(getattr(x, "dtype", None) == torch.bool for x in args[1])
    backend.waits += to_host or is_masked or func.overloadpacket in READS

    def unwrap(x):
        return x.inner if isinstance(x, OnDevice) else torch.device("cpu") if isinstance(x, torch.device) else x

    random = torch.Tag.nondeterministic_seeded in func.tags
    if random:
        hosts = torch.get_rng_state()
        torch.set_rng_state(backend.state)
    result = func(*[to_each(unwrap, x) for x in args], **{name: to_each(unwrap, x) for name, x in kwargs.items()})
    if random:
        backend.state = torch.get_rng_state()
        torch.set_rng_state(hosts)
    if func.overloadpacket is aten.to and (to_host or not ours):  # a move between devices always copies
        result = result.clone()

    def wrap(x):
        if not isinstance(x, torch.Tensor) or to_host:
            return x
        return ours[id(x)] if id(x) in ours else OnDevice(x)

    return to_each(wrap, result)


class Mode(TorchDispatchMode):
    """Catches the calls that make a tensor on the device from none that is there."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})
