"""`spanjudge init`: looks at the stored spans, and writes a config that fits them."""
