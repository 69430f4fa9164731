"""Nested values: records, whose fields are read as columns of their own."""
