"""The ingress: the proxy through which visitors reach sandboxes' ports. It holds no key."""
