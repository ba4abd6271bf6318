"""Activates the simulator in every Python process that has this directory on its PYTHONPATH."""

import importlib.util
import os
import sys

# Loaded by path, because the working directory may be anywhere and sys.path must stay as it is.
_path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
sys.modules["ptx_simulator"] = importlib.util.module_from_spec(
    importlib.util.spec_from_file_location("ptx_simulator", _path)
)
importlib.import_module("ptx_simulator.activation").install_import_hooks()
