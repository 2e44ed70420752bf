"""The published adapters that are small networks."""
