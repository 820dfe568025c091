"""How stored data is copied, expires and is erased."""
