"""Checks for drift: whether each column of new rows is distributed as it was in training.

`sample` takes a few thousand rows, `profile` records what the training rows were like, `checks` and
`numbers` compare the two, and `watch` does so over a stream of calls. Columns always come in the
order of the encoder's fields, and then of its scales.
"""
