"""The stages of the forward pass, from encoded rows to probabilities."""
