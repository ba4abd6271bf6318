"""Synthetic images and noise."""
