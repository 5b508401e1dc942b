"""MicroVMs: the launcher, its runtimes, and the client of the guest agent."""
