"""One reader for each format of log. Each implements `Part`, and `opening` chooses among them."""
