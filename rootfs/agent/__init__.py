"""The agent inside each VM: it runs commands, moves files and hands every connection to the gateway.

It uses the standard library only. It is a convenience and never a guard: the host trusts nothing that it does.
"""
