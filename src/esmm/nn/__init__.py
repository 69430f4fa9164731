"""Embeddings, towers and losses. Nothing here knows of files."""
