"""Peak resident memory of the race's dense lasso, as a multiple of its data, above the interpreter's own.

Linux only: it reads and resets the process's high-water mark.
"""

import re
from pathlib import Path

import numpy as np
from race.workloads import WORKLOADS

import optdsl as od


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def main() -> None:
    workload = WORKLOADS["lasso_dense"]

    def solve(data):
        return od.parse(workload.model, **vars(data)).solve()

    solve(workload.make(np.random.default_rng(1), **workload.sizes))  # loads the compiler and the kernels
    interpreter = resident("VmRSS")
    data = workload.make(np.random.default_rng(0), **workload.sizes)
    Path("/proc/self/clear_refs").write_text("5")
    status = solve(data).status
    print(f"{status}; peak {(resident('VmHWM') - interpreter) / data.A.nbytes:.2f}x the data")


if __name__ == "__main__":
    main()
