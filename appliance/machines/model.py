"""The values that pass between the launcher and its callers, and their bounds."""

import math
import re
from dataclasses import dataclass
from typing import Any

from appliance.errors import Invalid

# Least and most. The guest's kernel and agent do not start in less memory.
BOUNDS = {"vcpus": (1, 32), "memory_mib": (192, 1024 * 1024), "disk_mib": (16, 4 * 1024 * 1024)}

# The vsock ports of rootfs/agent/transport.py.
AGENT_PORT = 1024
EGRESS_PORT = 1025

# Machine.ended_because
DEADLINE = "its deadline passed"
EXITED = "the VM stopped by itself, or was killed"
LOST = "the VM ended while the launcher was not running"


def check_id(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[0-9a-f]{20}", value):
        raise Invalid("an id is 20 lower-case hexadecimal characters")
    return value


def check_digest(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"sha256:[0-9a-f]{64}", value):
        raise Invalid("an image's digest is sha256: and 64 lower-case hexadecimal characters")
    return value


def check_seconds(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e11 or math.isnan(value):
        raise Invalid("a deadline, or the time left, is a number of seconds")
    return float(value)


@dataclass(frozen=True)
class Shape:
    """The image and the sizes of a VM. VMs of one shape start from one template."""

    image: str
    vcpus: int = 1
    memory_mib: int = 512
    disk_mib: int = 2048

    def __post_init__(self) -> None:
        check_digest(self.image)
        for name, (least, most) in BOUNDS.items():
            value = getattr(self, name)
            if type(value) is not int or not least <= value <= most:
                raise Invalid(f"{name} must be a whole number from {least} to {most}", field=name)


@dataclass(frozen=True)
class Machine:
    """A VM. One that has ended holds nothing on the host, and stays listed until it is stopped."""

    id: str
    shape: Shape
    runtime: str
    deadline: float
    alive: bool = True
    restored: bool = False
    ended_because: str = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Machine":
        return cls(**{**fields, "shape": Shape(**fields["shape"])})


@dataclass(frozen=True)
class Snapshot:
    """A saved VM. `size` is what its memory and scratch disk take on the host's disk, in bytes."""

    id: str
    shape: Shape
    size: int
    created: float

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Snapshot":
        return cls(**{**fields, "shape": Shape(**fields["shape"])})


@dataclass(frozen=True)
class HostStatus:
    runtime: str
    runtime_version: str
    epoch: str  # Changes when the launcher restarts. Egress listeners must then be fetched again.
    cpus: int
    memory_total_mib: int
    memory_available_mib: int
