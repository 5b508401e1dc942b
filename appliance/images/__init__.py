"""Builds and imports guest images."""
