"""A trained model: the encoder with its network, how it scores, and its file."""
