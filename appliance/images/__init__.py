"""Builds and imports guest images."""

from appliance.images.guest import GuestFiles, build_guest, install_guest

__all__ = ["GuestFiles", "build_guest", "install_guest"]
