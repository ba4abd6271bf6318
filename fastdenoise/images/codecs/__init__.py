"""One module for each file format. A library codes the pixels; the module keeps the container around them."""

import importlib.util

for _name in ("imagecodecs", "tifffile", "OpenEXR", "simplejpeg"):
    if importlib.util.find_spec(_name) is None:
        raise ModuleNotFoundError(f'image files need {_name}: pip install ".[images]"', name=_name)
