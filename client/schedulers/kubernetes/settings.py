"""The table [kubernetes] of a site's settings."""

import re
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple


class Toleration(NamedTuple):
    """A taint that glideins accept on a node."""

    key: str
    value: str | None  # None matches any, as for `effect`
    effect: str | None


def _toleration(value: object) -> Toleration:
    pattern = r"([\w./-]+)(?:=([\w.-]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?"
    if not (match := re.fullmatch(pattern, str(value), re.ASCII)):
        raise ValueError(f'{value!r} is not a taint; write "KEY", "KEY=VALUE" or "KEY:NoSchedule"')
    return Toleration(*match.groups())


def _namespace(value: object) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", str(value)):
        raise ValueError(
            f"{value!r} is not a namespace; use up to 63 lowercase letters, digits and -"
        )
    return str(value)


@dataclass(frozen=True)
class KubernetesSettings:
    """Which cluster to use, and where and from which image glideins run in it."""

    context: str | None = None
    namespace: Annotated[str, _namespace] = "glideway"
    image: str | None = None
    tolerations: list[Annotated[Toleration, _toleration]] = field(default_factory=list)
    node_selector: dict[str, str] = field(default_factory=dict)
    gpu_resource: str = "nvidia.com/gpu"
