"""Turns a Dockerfile, or a template of the E2B SDK, into the steps of a build. Nothing here does I/O."""
