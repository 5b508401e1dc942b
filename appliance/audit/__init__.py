"""The audit trail: events, their chain, and their export."""
