"""Series and their clocks, pending forecasts, and the one loop."""
