"""Amounts in words."""


def with_prefix(amount: float, unit: str) -> str:
    """Return `amount` to three digits, as in "1.5 MB"."""
    prefixes = ["", "k", "M", "G", "T", "P", "E"]
    while amount >= 999.5 and len(prefixes) > 1:
        amount /= 1000
        del prefixes[0]
    return f"{amount:.3g} {prefixes[0]}{unit}"


def counted(count: int, noun: str) -> str:
    """Return `count` and the noun that agrees with it, as in "2 variables"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
