"""The front process, and its HTTP port with the UI and API. Thin: it parses, calls and shows."""
