"""The loop, and all that it keeps between calls. Start reading at ``loop.py``."""
