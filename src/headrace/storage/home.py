"""The folder for what outlasts a job, such as tunings and frame indexes."""

import hashlib
import os
from pathlib import Path


def home() -> Path:
    chosen = os.environ.get("HEADRACE_HOME")
    if chosen:
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "headrace"


def working_folder(url: str) -> Path:
    """Where a run works whose results go to this URL. The URL's secrets have no part in its name."""
    return home().absolute() / "outputs" / hashlib.sha256(url.partition("?")[0].encode()).hexdigest()[:16]
