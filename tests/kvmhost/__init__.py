"""Runs tests under real, jailed Firecracker: directly where KVM is usable, else inside an emulated KVM host."""

import os

INSIDE = "FUMEHOOD_TEST_FIRECRACKER"


def inside():
    """Whether this process is in such a run."""
    return bool(os.environ.get(INSIDE))


def runtime_under_test():
    return "firecracker" if inside() else "qemu"
