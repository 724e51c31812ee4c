"""The versions of torch and of its NCCL, without the seconds that importing torch takes."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import sys
from importlib import metadata

_NCCL_WHEELS = ("nvidia-nccl-cu11", "nvidia-nccl-cu12", "nvidia-nccl-cu13")


def installed() -> dict[str, str]:
    versions = {}
    for name in ("torch", *_NCCL_WHEELS):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def nccl_version() -> str | None:
    """Of the NCCL that came with this interpreter's torch, as a wheel or from conda. None if that is not clear."""
    versions = installed()
    required = " ".join(metadata.requires("torch") or ()) if "torch" in versions else ""
    wheels = [name for name in _NCCL_WHEELS if name in versions]
    found = [versions[name] for name in [name for name in wheels if name in required] or wheels]
    conda = glob.glob(os.path.join(glob.escape(sys.prefix), "conda-meta", "nccl-[0-9]*.json"))
    found = found or [os.path.basename(path).split("-")[1] for path in conda]
    found = found or re.findall(r"nvidia-nccl-cu\d+ ?\(?==([\d.]+)", required)
    return found[0] if len(set(found)) == 1 else None
