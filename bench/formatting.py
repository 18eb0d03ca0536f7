"""Number formatting for the benchmark tables."""


def format_number(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"
