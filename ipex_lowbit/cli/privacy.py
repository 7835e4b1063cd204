"""Takes what could name a person or a machine out of the text of an error."""

import contextlib
import getpass
import os
import platform
import re
import sys
import tempfile

_START = r"(?:(?<![\w.])|(?<=-[A-Za-z]))"  # A path begins a word, or follows a compiler's flag.
_PATH = re.compile(_START + r"(?:<folder>|[A-Za-z]:)?(?:[\\/]+[^\s\\/'\",:;|]+)+")
_RELATIVE_PATH = re.compile(
    r"(?<![^\s'\"(=])[\w.~][\w.~-]*(?:[\\/]+[^\s\\/'\",:;|]+){2,}"
)  # A header's name has one slash.


def _user_name() -> str:
    with contextlib.suppress(OSError, KeyError, ImportError):
        return getpass.getuser()
    return ""


def anonymous(text: str) -> str:
    """Leaves only the last part of each path, and neither the user's name nor the machine's."""
    known = {os.path.expanduser("~"), os.getcwd(), sys.prefix, sys.base_prefix, tempfile.gettempdir()}
    for folder in sorted((each for each in known if len(each) > 3), key=len, reverse=True):  # They may hold spaces.
        parts = map(re.escape, re.split(r"[\\/]+", folder))
        text = re.sub(_START + r"[\\/]+".join(parts) + r"(?!\w)", "<folder>", text, flags=re.IGNORECASE)
    for pattern in (_PATH, _RELATIVE_PATH):
        text = pattern.sub(lambda found: ".../" + re.split(r"[\\/]", found[0])[-1], text)
    for name in filter(None, (platform.node(), _user_name())):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text, flags=re.IGNORECASE)
    return text
