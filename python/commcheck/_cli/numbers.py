"""Numbers for people."""

import math


def format_size(size: float) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{size / 1024**power:.4g} {units[power]}"


def format_number(value: float) -> str:
    """Three significant digits, and no exponent."""
    if value == 0:
        return "0"
    return f"{value:.{min(max(2 - math.floor(math.log10(value)), 0), 5)}f}"


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
