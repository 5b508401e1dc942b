"""The worker: takes accepted work through its life, and cleans up after any crash."""
