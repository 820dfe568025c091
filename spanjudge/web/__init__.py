"""The server: its processes, and the HTTP port with its UI and API. Thin: it parses, calls and shows."""
