"""The export as CSV or JSON."""

import pandas as pd

_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = table.map(
        lambda value: f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_START) else value
    )
    return safe.to_csv(index=False, float_format="%.10g", lineterminator="\n")


def to_json(table: pd.DataFrame) -> str:
    return table.to_json(orient="records", indent=1, force_ascii=False, double_precision=12) + "\n"
