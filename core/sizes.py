"""Sizes in bytes, as people write them."""

import re

from mlxcel.core.errors import InvalidRequest


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def parse_size(text: str, flag: str) -> int:
    """512MB and 512M are decimal; 512MiB is binary."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise InvalidRequest(f"{flag} must be a size such as 512MB or 2GiB, not {text!r}", flag)
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " "))
