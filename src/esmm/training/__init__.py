"""From a raw log to a trained model."""
