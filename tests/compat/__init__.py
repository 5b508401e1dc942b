"""Holds today's code to what earlier releases offered and stored. docs/compatibility.md says how to add a release."""
