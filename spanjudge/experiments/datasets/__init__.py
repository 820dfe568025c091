"""Examples, where they come from, and the named versions in which they are stored."""
