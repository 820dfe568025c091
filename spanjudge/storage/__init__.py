"""The data folder: the inbox, the Delta tables, and the SQL views over them.

Every row enters through the inbox, and only the holder of the writer's lock changes a table. Readers take no lock.
"""
