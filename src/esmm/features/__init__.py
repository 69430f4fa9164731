"""Fitting the encoder, applying it, and the encoded log on disk."""
