"""The node cache: one copy of a store's files for all of a machine's processes."""
