"""The command line: the only package that prints or exits.

Commands import what they need inside their functions, so that `--help` is instant.
"""
