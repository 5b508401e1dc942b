"""The egress gateway: the only way out of a sandbox. No Django: it is handed a source of grants and a sink."""
