"""Reading files and in-memory tables as batches of raw columns, and writing results."""
