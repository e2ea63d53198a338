"""Placement, speculation, staging and prices, each beside its baseline and with a chart.

python -m benchmarks.data tashi
python -m benchmarks.data swim TRACE     # in SWIM's format
python -m benchmarks.data round
python -m benchmarks.data stragglers
python -m benchmarks.data staging
python -m benchmarks.data prices
python -m benchmarks.data real-scan      # as root, with iproute2
python -m benchmarks.data real-prices    # likewise
"""

import argparse

from benchmarks.data import placement, prices, real, staging, stragglers, swim

PARTS = {
    "tashi": placement.tashi,
    "swim": swim.compare,
    "round": placement.one_round,
    "stragglers": stragglers.compare,
    "staging": staging.compare,
    "prices": prices.compare,
    "real-scan": real.scan,
    "real-prices": real.prices,
}

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("part", choices=PARTS)
parser.add_argument("trace", nargs="?")
chosen = parser.parse_args()
if (chosen.part == "swim") != bool(chosen.trace):
    parser.error("swim takes a trace, and no other part does")
PARTS[chosen.part](*filter(None, [chosen.trace]))
