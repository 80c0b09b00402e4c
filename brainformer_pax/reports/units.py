"""Counts as people read them."""


def short(count: float) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= 0.9995 * size:
            return (
                f"{count / size:.3g}{unit}" if count < 999 * size else f"{count / size:,.0f}{unit}"
            )
    return str(count)
