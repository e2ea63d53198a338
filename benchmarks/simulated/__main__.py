"""Regenerates every figure and chart of docs/results.md.

python -m benchmarks.simulated [SECTION…] [--trace FILE]…
"""

import argparse
import time
from pathlib import Path

from benchmarks.common import accept_any_of
from benchmarks.simulated import (
    paper,
    past_use,
    random_cases,
    reality,
    replays,
    scale,
    tenants,
    tuning,
    users,
)

SECTIONS = {
    "paper": paper.main,
    "random": random_cases.banking,
    "caps": random_cases.floors_and_caps,
    "tenants": tenants.many_tenants,
    "users": users.main,
    "small-caps": tenants.binding_caps,
    "past-use": past_use.main,
    "kernels": tenants.kernels,
    "bursty": random_cases.bursty,
    "baselines": random_cases.baselines,
    "tuning": tuning.main,
    "scale": scale.sizes,
    "optimiser": scale.optimiser,
    "reality": reality.main,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    accept_any_of(parser, "SECTION", [*SECTIONS, "replays"])
    parser.add_argument("--trace", action="append", type=Path, default=[], help="a log to replay")
    flags = parser.parse_args()
    SECTIONS["replays"] = lambda: replays.main(flags.trace)
    for name in flags.chosen:
        began = time.monotonic()
        print(f"\n## {name}", flush=True)
        SECTIONS[name]()
        print(f"\n({time.monotonic() - began:.0f} s)", flush=True)
