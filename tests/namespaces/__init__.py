"""A runtime for tests that are not about the VM: the real guest agent on the real image, in Linux namespaces.

It is no security boundary, and is not shipped. Only `python tests/namespaces/fumehood.py` selects it.
"""
