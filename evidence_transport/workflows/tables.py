"""Tables shared by the HTML reports and the terminal output."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from markupsafe import Markup

from ..export.report import page


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


def make_checks_table(verdict: Mapping[str, Any]) -> Table:
    rows = [
        [
            check["name"],
            check["value"],
            f"{check['relation']} {page.format_value(check['limit'])}",
            _format_result(check),
        ]
        for check in verdict["checks"]
    ]
    return Table(["Check", "Candidate", "Must be", "Result"], rows)


def _format_result(check: Mapping[str, Any]) -> str:
    return "pass" if check["passed"] else "FAIL" if check["measured"] else "not measured"


def make_checks_block(verdict: Mapping[str, Any]) -> Markup:
    header, rows = make_checks_table(verdict)
    return page.make_table(header, [[*row[:-1], page.make_badge(row[-1], good=row[-1] == "pass")] for row in rows])


def make_intervals_table(intervals: Mapping[str, Any], titles: Mapping[str, str]) -> Table:
    """Tabulate the means of V5 and the candidate, and their paired difference with its interval."""
    rows = []
    for name, roles in intervals.items():
        mean, low, high = roles["difference"].values()
        interval = None if math.isnan(low) else f"{low:+.3g} to {high:+.3g}"
        rows.append([titles[name], roles["baseline"]["mean"], roles["candidate"]["mean"], f"{mean:+.3g}", interval])
    return Table(["", "V5", "Candidate", "Difference", "95% interval"], rows)


def format_settings(config: Mapping[str, Any]) -> str:
    size, shape = ("x".join(map(str, config[name])) for name in ("image_size", "grid_shape"))
    box = "fitted to the context" if config["box"] is None else f"from {config['box'][:3]} to {config['box'][3:]}"
    return f"Images are {size}, with {config['samples']} samples on a ray; the grid is {shape}, in a box {box}."
