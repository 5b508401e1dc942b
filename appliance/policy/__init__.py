"""Egress rules and decisions. Pure: no I/O, no Django."""
