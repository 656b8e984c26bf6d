"""Reads the controller's settings from `scontrol show config`. Bad text raises ValueError."""

import re
from typing import NamedTuple


class Controller(NamedTuple):
    """What `scontrol show config` tells of the Slurm controller."""

    time: int
    release: tuple[int, ...]
    privileged: bool  # our account is root or SlurmUser
    keeps_ended_for: int  # the seconds for which an ended job is still listed; 0 is for ever
    settings: dict[str, str]

    def has(self, setting: str, word: str) -> bool:
        """Returns whether a setting that is a list has this word, in any case."""
        return word.lower() in self.settings.get(setting, "").lower().split(",")

    def hides(self, what: str) -> bool:
        """Returns whether PrivateData hides, say, other users' "jobs" from our account."""
        return self.has("PrivateData", what) and not self.privileged

    @property
    def lists_ended_since(self) -> int:
        """The time from which every ended job is still listed. It is never 0, which is unknown."""
        return self.time - self.keeps_ended_for if self.keeps_ended_for else 1

    @property
    def has_database(self) -> bool:
        return self.has("AccountingStorageType", "accounting_storage/slurmdbd")

    @property
    def rewrites_jobs(self) -> bool:
        """Whether a plugin may give a job another partition, account or QOS than it asks for."""
        return "JobSubmitPlugins" in self.settings or "CliFilterPlugins" in self.settings


def parse_controller(config: str, uid: int) -> Controller:
    """Reads the output of `scontrol show config`, as it applies to the user `uid`."""

    def find(pattern: str) -> str:
        if not (match := re.search(f"^{pattern}", config, re.MULTILINE)):
            raise ValueError("a setting is missing")
        return match[1]

    find(r"(PrivateData) *= ")
    settings = re.findall(r"^(\w+) *= (?!\(null\))(.+)", config, re.MULTILINE)
    return Controller(
        time=int(find(r"Configuration data as of (\d+)$")),  # the controller stamps its reply
        release=tuple(map(int, find(r"SLURM_VERSION *= (\d+\.\d+)").split("."))),
        privileged=uid in (0, int(find(r"SlurmUser *= .*\((\d+)\)"))),
        keeps_ended_for=int(find(r"MinJobAge *= (\d+)(?!\S)")),
        settings=dict(reversed(settings)),  # plugins' own settings come last
    )
