"""The images of the manual."""
