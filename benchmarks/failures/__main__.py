"""python -m benchmarks.failures [SECTION…] [--trials N]"""

import argparse

from benchmarks.common import accept_any_of
from benchmarks.failures import real, serf, shares, simulated

SECTIONS = {
    "simulated-takeover": simulated.takeover,
    "simulated-partition": simulated.partition,
    "simulated-hour": simulated.lossy_hour,
    "simulated-slow-links": simulated.slow_links,
    "takeover": real.takeover,
    "takeover-shares": shares.takeover,
    "restart-shares": shares.restart,
    "partition": real.partition,
    "saturated": real.saturated,
    "serf": serf.compare,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    accept_any_of(parser, "SECTION", SECTIONS)
    parser.add_argument("--trials", type=int, default=100, help="for each level; a fifth for some")
    options = parser.parse_args()
    for name in options.chosen:
        print(f"\n## {name}", flush=True)
        SECTIONS[name](options.trials)


if __name__ == "__main__":
    main()
