"""Builds the one archive from which an air-gapped host is installed."""
