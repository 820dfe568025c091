"""The server's processes: the front one, and those that it starts, restarts and keeps on the current config.

It owns the ports, and knows nothing of pages or routes: `web` supplies the application that the HTTP port serves.
"""
