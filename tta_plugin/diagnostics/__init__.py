"""Whether adapting helps, and why."""
