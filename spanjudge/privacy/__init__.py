"""Redaction, retention, erasure and backup: what a data folder may keep, and for how long.

Every store in the folder is declared by its owner, and listed in `stores`. The code here decides what must go, and each
store removes it from its own files.
"""
