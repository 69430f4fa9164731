"""The first pass over a log, which records what each column holds."""
