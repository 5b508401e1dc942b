"""Fuzzes the parsers that face a guest or an admin's text: `python -m tests.fuzz`."""
