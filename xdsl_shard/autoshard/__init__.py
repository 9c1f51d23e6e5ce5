"""The plan search, and calibration of the rates that it uses."""
