"""From proposals to the issued forecast: the guard's weights and trust, calibration and bounds."""
