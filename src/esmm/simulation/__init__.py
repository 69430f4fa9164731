"""A simulated shop whose true click and conversion rates are known."""
