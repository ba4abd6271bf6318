"""Measurements on a GPU, and estimates on the simulator."""
