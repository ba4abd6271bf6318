"""The site of the manual and the API reference: sphinx-build -W -c docs . build/site"""

import importlib.metadata

project = "fastdenoise"
release = importlib.metadata.version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# The source directory is the repository's root, so that relative links work both here and in a checkout.
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**", "tests/ptx_simulator/README.md"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 3

default_role = "py:obj"
smartquotes_action = "D"  # dashes only, since quotes mark string values
add_module_names = False
autodoc_member_order = "bysource"
python_maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
