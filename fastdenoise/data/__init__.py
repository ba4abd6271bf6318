"""Training data: image sets, crop sampling, corruptions and synthetic images."""
