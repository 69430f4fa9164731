"""A labelled log that is encoded on disk, with its folds and conversion delays."""
