"""The edges: GluonTS entries and data frames, to and from the loop."""
