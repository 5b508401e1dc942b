"""Fumehood: what the appliance does."""

__version__ = "0.1.0"
