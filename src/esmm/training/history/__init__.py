"""Fitting a model's level and history, and giving each training row its point-in-time inputs.

`levels` measures the level against the additive model, `keys` chooses what to count, and `inputs`
replays the log. `first_fit` puts them together for a new model, as `training.update` does for an
old one.
"""
