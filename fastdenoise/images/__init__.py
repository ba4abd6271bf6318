"""Image files: discovery, codecs, the read and write pipeline, metrics and the report."""
