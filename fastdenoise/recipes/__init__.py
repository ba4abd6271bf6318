"""End-to-end workflows, one in each file."""
