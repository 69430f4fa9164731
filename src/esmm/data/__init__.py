"""From files and frames to batches of columns, their kinds and their labels."""
