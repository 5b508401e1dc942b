"""The entry point of each process: a `main` that `fumehood serve` calls."""
