"""Starts the agent on the folders and the transport that init provides."""

from . import transport
from .cgroups import Cgroups
from .startup import run

run("/workload", "/spool", Cgroups(), transport.listen, transport.dial)
