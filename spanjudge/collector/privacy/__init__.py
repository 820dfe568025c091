"""What the writer keeps out of the tables: redacted text, and erased traces."""
