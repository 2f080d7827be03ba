"""The median of each figure of another benchmark, over several runs."""

import argparse
import json
import statistics
import subprocess
import sys

from benchmarks.support.report import report


def figures_of(name, flags):
    output = subprocess.check_output([sys.executable, "-m", f"benchmarks.{name}", *flags], text=True)
    print(output, flush=True)
    return {key: value for key, value in json.loads(output.splitlines()[-1]).items() if isinstance(value, float)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("name")
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    runs = [figures_of(options.name, options.flags) for _ in range(options.runs)]
    values = {key: [run[key] for run in runs] for key in runs[0]}
    rows = [{"": key, "median": statistics.median(x), "least": min(x), "most": max(x)} for key, x in values.items()]
    report(rows, **{row[""]: row["median"] for row in rows})


if __name__ == "__main__":
    main()
