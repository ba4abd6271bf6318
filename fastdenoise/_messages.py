"""File names and errors as text for people."""

import re


def escape_controls(text: str) -> str:
    """Escapes only what would break a line or a terminal: control characters, and bytes that are not UTF-8."""
    return re.sub("[\x00-\x1f\x7f-\x9f\udc80-\udcff]", lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text)


def describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename2 or error.filename}: {error.strerror}"
    return str(error)
