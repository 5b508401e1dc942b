"""What `fumehood doctor --containment` runs: probes inside a sandbox, and the servers that they aim at."""
