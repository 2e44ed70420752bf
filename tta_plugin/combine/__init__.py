"""From proposals to the issued forecast: the guard, calibration and bounds."""
