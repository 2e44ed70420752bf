"""Saving a predictor, and opening what any release saved."""
