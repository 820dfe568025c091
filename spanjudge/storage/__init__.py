"""The data folder: the inbox, the Delta tables, the SQL views over them, and annotation tables in pandas.

Every row enters through the inbox, and only the holder of the writer's lock changes a table. No reader waits for it.
"""
