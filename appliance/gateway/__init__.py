"""The egress proxy. It is handed a source of grants and a sink for events."""
