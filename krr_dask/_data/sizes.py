"""Amounts of memory and disk, as messages give them."""


def size_text(size: float) -> str:
    for unit, step in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= step:
            return f"{size / step:,.{0 if size >= 100 * step else 1}f} {unit}"
    return f"{size / 1e3:.0f} kB"
