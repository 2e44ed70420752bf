"""Files of series, to and from tables."""
