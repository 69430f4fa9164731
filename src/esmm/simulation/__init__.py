"""A simulated shop whose true rates are known."""
