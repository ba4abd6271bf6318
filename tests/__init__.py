import os

# Set before torch loads. Idle OpenMP threads spin otherwise, which under `pytest -n` takes the other worker's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
