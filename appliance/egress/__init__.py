"""Profiles, secrets, static hosts, trusted CAs and mirrors."""
