"""Reading cells as ids, numbers, times and lists."""
