"""The published adapters that search a library of past windows."""
