"""One reader for each form that a log comes in."""
