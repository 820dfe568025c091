"""From OTLP bytes to table rows: the receivers, the conventions, and the writer.

A request is acknowledged only once it is in the inbox. Bad data is refused or kept with a warning, and stops nothing.
"""
