"""The model file, the upgrader for its old formats, and checks on the paths of outputs."""
