"""The members of the default blend."""
