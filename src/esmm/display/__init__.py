"""Results as text tables and as charts."""
