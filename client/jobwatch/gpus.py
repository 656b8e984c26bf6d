"""The use of a job's NVIDIA GPUs, where NVML and its Python package exist."""

import importlib
from collections.abc import Mapping
from typing import Any


class Gpus:
    def __init__(self, environment: Mapping[str, str]) -> None:
        listed = environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
        self.names = [name for name in listed if name.isdecimal() or name[:4] in ("GPU-", "MIG-")]
        self._nvml = _load() if self.names else None

    def read(self) -> tuple[float, float] | tuple[None, None]:
        """How many are busy, and the megabytes in use."""
        if not (nvml := self._nvml):
            return None, None
        try:
            devices = [
                nvml.nvmlDeviceGetHandleByIndex(int(name))
                if name.isdecimal()
                else nvml.nvmlDeviceGetHandleByUUID(name)
                for name in self.names
            ]
            percent = sum(nvml.nvmlDeviceGetUtilizationRates(each).gpu for each in devices)
            used = sum(nvml.nvmlDeviceGetMemoryInfo(each).used for each in devices)
        except nvml.NVMLError:  # as for a MIG slice, which has no utilisation
            return None, None
        return percent / 100, round(used / 2**20, 1)


def _load() -> Any:
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return None
    return nvml
