"""A trained model, and the pipeline that scores with it."""
