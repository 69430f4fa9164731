"""Parsers that turn a column's raw cells into ids, numbers, times and lists."""
