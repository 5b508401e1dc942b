"""Sandboxes and tasks, from submission to removal."""
