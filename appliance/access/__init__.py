"""Users, agents, roles and tokens."""
