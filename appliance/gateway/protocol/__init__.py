"""Reads and writes HTTP/1.1 and the TLS hello. Nothing in this package does I/O."""
