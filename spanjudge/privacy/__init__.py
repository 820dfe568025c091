"""Redaction, retention, erasure and backup: what a data folder may keep, and for how long."""
