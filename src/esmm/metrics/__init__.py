"""Metrics and their confidence intervals, from labels and scores."""
