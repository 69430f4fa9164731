"""Reading files and frames as batches of raw columns."""
