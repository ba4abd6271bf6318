"""The cases and the timer behind `fastdenoise bench`."""
