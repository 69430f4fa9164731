"""A log as impressions: its schema, its side tables and its labels."""
