"""Frames, GluonTS entries and files, read into one form: the panel."""
