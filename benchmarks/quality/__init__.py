"""Accuracy and PSNR on public data."""
