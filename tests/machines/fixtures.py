"""Fixtures for tests that need real VMs without the rest of the appliance. Import those that you want."""

import shutil
from types import SimpleNamespace

import pytest

from tests.kvmhost import inside, runtime_under_test
from tests.machines.launchers import RunningLauncher, new_id


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    """A launcher on QEMU, or on Firecracker in the runs that tests/kvmhost starts."""
    root = tmp_path_factory.mktemp("launcher")
    # Firecracker writes out all of a VM's memory for each snapshot, which is slow in an emulated host.
    try:
        with RunningLauncher(root / "data", runtime_under_test(), 256 if inside() else 512) as running:
            yield running
    finally:
        shutil.rmtree(root)


@pytest.fixture(scope="session")
def shape(launcher):
    return launcher.shape


@pytest.fixture
def vm(launcher):
    """A fresh VM: its `id`, and its prepared `guest`."""
    vm_id = new_id()
    try:
        yield SimpleNamespace(id=vm_id, guest=launcher.ready_vm(vm_id=vm_id))
    finally:
        launcher.stop(vm_id)
