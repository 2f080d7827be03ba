"""The output of every benchmark: a table for people, then one line of JSON for programs."""

import json


def report(rows, **figures):
    """`rows` are dicts with the same keys."""
    cells = [list(rows[0])] + [[f"{v:.4g}" if isinstance(v, float) else str(v) for v in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    print(json.dumps(figures))
