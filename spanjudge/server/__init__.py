"""The server's processes beside the front one: starts them, restarts them, and keeps them on the current config.

It knows nothing of HTTP. `web/front.py` is the process that holds it.
"""
