"""Simulated GPUs. Data stays in CPU memory, and each storage is tagged with the device that it simulates."""

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
NONDETERMINISTIC_ON_CUDA = {"median", "nanmedian", "histc", "put_"}
CROSS_DEVICE_FUNCTIONS = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
# Their results, or the shapes of their results, are needed on the host.
SYNCHRONIZING_FUNCTIONS = {
    *("item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__"),
    *("nonzero", "unique", "masked_select", "linalg_cholesky", "linalg_solve", "linalg_svd", "linalg_pinv"),
}


def get_simulated_device(tensor):
    """Return the device that a tensor is tagged with, or None inside ``vmap``, where it has no storage."""
    try:
        return getattr(tensor.untyped_storage(), "simulated_device", CPU)
    except NotImplementedError:
        return None


def tag_tensors(result, device):
    if device.type == "cuda":
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and get_simulated_device(tensor) and not tensor.is_meta:
                tensor.untyped_storage().simulated_device = device
    return result


def normalize_device(device):
    return torch.device("cuda", 0) if str(device) == "cuda" else torch.device(device)


def simulate_to(tensor, *args, copy=False, non_blocking=False, **kwargs):
    """Implement ``Tensor.to``."""
    source_device = get_simulated_device(tensor)
    device = source_device
    dtype = tensor.dtype
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, Tensor):
            device = get_simulated_device(argument)
            dtype = argument.dtype
        elif isinstance(argument, torch.dtype):
            dtype = argument
        elif isinstance(argument, str | torch.device):
            device = normalize_device(argument)
    if device is None or device.type == "meta":
        return tensor.to(dtype)
    return tag_tensors(tensor.to(dtype, copy=copy or device != source_device), device)


def validate_cuda_call(name, tensors, args, kwargs):
    """Raise as CUDA does for NumPy views, CPU generators, nondeterministic operations and mixed devices."""
    if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
        raise TypeError("A tensor on a GPU cannot be converted to a NumPy array.")
    is_weighted_bincount = name == "bincount" and len(tensors) > 1
    if "generator" in kwargs or is_weighted_bincount or name in NONDETERMINISTIC_ON_CUDA:
        raise RuntimeError(f"{name} got a CPU generator, or has no deterministic GPU implementation.")
    if name in ("__getitem__", "__setitem__") and get_simulated_device(args[0]) != CPU:
        return  # the index and the assigned value may be on the CPU
    devices = set()
    for tensor in tensors:
        device = get_simulated_device(tensor)
        if tensor.ndim or device != CPU:  # a CPU scalar combines with any device
            devices.add(device)
    if len(devices) > 1 and name not in CROSS_DEVICE_FUNCTIONS:
        raise RuntimeError(f"{name} expected tensors on one device; got {devices}.")


def is_synchronizing(name, args):
    """Return whether a call makes the host wait for a GPU."""
    if not (args and isinstance(args[0], Tensor)) or get_simulated_device(args[0]) in (CPU, None):
        return False
    if name in ("__getitem__", "__setitem__"):
        return any(isinstance(index, Tensor) and index.dtype == torch.bool for index in tree_leaves(args[1]))
    return name in SYNCHRONIZING_FUNCTIONS


class SimulatedGPUMode(TorchFunctionMode):
    """Propagates device tags through torch functions, and enforces the restrictions of CUDA."""

    def __init__(self):
        super().__init__()
        self.synchronizing_calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        is_property = function.__name__ == "__get__"
        name = function.__self__.__name__ if is_property else function.__name__
        if is_synchronizing(name, args):
            self.synchronizing_calls.append(name)
        if name == "to":
            return simulate_to(*args, **kwargs)
        if name == "cpu":
            return simulate_to(*args, CPU, **kwargs)
        if kwargs.get("device") is not None and normalize_device(kwargs["device"]).type == "cuda":
            return simulate_to(function(*args, **kwargs | {"device": CPU}), kwargs["device"])

        operands = args[:1] if name == "__deepcopy__" else tree_leaves((args, kwargs))
        tensors = [value for value in operands if isinstance(value, Tensor) and get_simulated_device(value)]
        device = next((device for device in map(get_simulated_device, tensors) if device != CPU), CPU)
        if device != CPU:
            device_properties = {"device": device, "is_cpu": False, "is_cuda": True}
            if name in device_properties:
                return device_properties[name]
            validate_cuda_call(name, tensors, args, kwargs)
        result = function(*args, **kwargs)
        return result if name in ("copy_", "__set__") else tag_tensors(result, device)


@pytest.fixture
def simulated_gpu():
    """The active ``SimulatedGPUMode``."""
    with SimulatedGPUMode() as mode:
        yield mode


@pytest.fixture(params=["simulated", "cuda"])
def gpu(request):
    """The name of a simulated or a real GPU. A real one runs with deterministic algorithms."""
    if request.param == "simulated":
        with SimulatedGPUMode():
            yield "cuda:1"
        return
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        yield "cuda:0"
        torch.use_deterministic_algorithms(False)
