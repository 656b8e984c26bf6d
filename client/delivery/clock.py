"""Notices that this host's clock was set between two moments, even across processes."""

import time
from pathlib import Path

from msgspec import Struct

from glideway.common.messages.report import CLOCK_TOLERANCE


class ClockMark(Struct, array_like=True):
    boot: str  # empty where the system does not tell boots apart
    booted_at: float  # by the clock as it was set then

    def step_since(self, earlier: "ClockMark") -> float:
        step = self.booted_at - earlier.booted_at
        same_boot = self.boot and self.boot == earlier.boot
        return step if same_boot and abs(step) >= CLOCK_TOLERANCE else 0


def mark() -> ClockMark:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ClockMark("", 0)
    return ClockMark(boot, round(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME), 3))
