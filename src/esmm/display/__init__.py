"""Text tables and SVG charts for showing results."""
