"""Who may reach a port of a sandbox: traffic tokens, links, and the decision on each visit."""
