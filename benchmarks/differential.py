"""Solves random convex models with every eligible solver and with CVXPY; see docs/correctness.md."""

import argparse
import json
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "correctness"))

from judging import judge, random_model


def summarise(records: list[dict]) -> int:
    findings = [(record["seed"], *finding) for record in records for finding in record["findings"]]
    faults = [(seed, solver, status, fault) for seed, solver, _, status, fault, _ in findings if fault]
    for seed, solver, status, fault in faults:
        print(f"seed {seed}, {solver}, {status}: {fault}")
    statuses = Counter(status for _, solver, _, status, _, _ in findings if solver == "auto")
    print(
        f"{len(records)} models, {len(findings)} solves, {len(faults)} faults; under auto: {dict(statuses)}"
    )
    return len(faults)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 5000), metavar=("FIRST", "STOP"))
    parser.add_argument("--log", type=Path, help="a file of records; seeds that it holds are not run again")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no model after this long")
    parser.add_argument("--auto-only", action="store_true", help="force no solver")
    arguments, started = parser.parse_args(), time.perf_counter()
    log = arguments.log
    records = list(map(json.loads, log.read_text().splitlines())) if log and log.exists() else []
    for seed in sorted(set(range(*arguments.seeds)) - {record["seed"] for record in records}):
        if time.perf_counter() - started > arguments.seconds:
            break
        begun = time.perf_counter()
        reference, findings = judge(random_model(seed), not arguments.auto_only)
        seconds = round(time.perf_counter() - begun, 2)
        records.append({"seed": seed, "cvxpy": reference, "seconds": seconds, "findings": findings})
        if log:
            with log.open("a") as file:
                print(json.dumps(records[-1]), file=file)
    sys.exit(summarise(records) > 0)


if __name__ == "__main__":
    main()
