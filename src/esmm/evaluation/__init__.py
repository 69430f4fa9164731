"""Evaluating a trained model on a labelled log."""
