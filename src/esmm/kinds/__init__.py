"""The feature kinds, each of which says how one sort of column becomes features."""
