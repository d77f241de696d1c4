"""Device selection, the torch modes of a fit, and the timing of its stages."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter

import torch

from elmtorch.utils.errors import InputError
from elmtorch.utils.parallel import limit_intraop_threads


def validate_device(name: str, dtype: torch.dtype = torch.float64) -> torch.device:
    """Return the device with a given name.

    Args:
        name: A torch device name, such as "cuda:0".
        dtype: The dtype that the device must support.

    Raises:
        InputError: If this machine lacks the device, or the device lacks the dtype.
    """
    try:
        return torch.empty(0, dtype=dtype, device=name).device
    except RuntimeError, AssertionError, TypeError, ImportError:
        dtype_name = str(dtype).removeprefix("torch.")
        raise InputError(
            f"Device {name!r} is not available for {dtype_name} on this machine. Use 'cpu'."
        ) from None


def get_fit_device(data_device: torch.device) -> torch.device:
    """Return the device to fit on: that of the data, or the CPU instead of MPS, which has no float64.

    Args:
        data_device: The device that holds the data.
    """
    return torch.device("cpu") if data_device.type == "mps" else data_device


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether a device has hardware support for bfloat16.

    Args:
        device: The device.
    """
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu":
        return False
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


@contextmanager
def enter_fit_mode() -> Iterator[None]:
    """Limit intra-op threads, and suspend the caller's inference mode and autocast.

    A fit chooses its own threads and precision, and creates tensors that are later modified in place.
    """
    with ExitStack() as stack:
        stack.enter_context(limit_intraop_threads())
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        for device_type in filter(torch.is_autocast_enabled, ["cpu", "cuda"]):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def record_duration(durations: dict[str, float], stage: str) -> Iterator[None]:
    """Add the wall-clock time of the ``with`` block to ``durations[stage]``.

    Args:
        durations: Seconds by stage.
        stage: The key to update, such as "training".
    """
    start_time = perf_counter()
    yield
    durations[stage] = durations.get(stage, 0.0) + perf_counter() - start_time
