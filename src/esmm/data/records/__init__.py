"""Nested values: the fields of records, and the entries of vectors."""
