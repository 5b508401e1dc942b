"""The entry point of each of the four processes: a `main` that `fumehood serve` calls."""
