"""Values written into SQL."""


def literal(text: str) -> str:
    """Text as SQL, for the places that take no bound value."""
    return "('" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "')"
