"""How fast tasks start and leases are decided, and what a large array and a bad node cost.

python -m benchmarks.jobs rate      # as root; needs Slurm, munge and PyPI's hyperqueue
python -m benchmarks.jobs latency
python -m benchmarks.jobs array
python -m benchmarks.jobs scale
python -m benchmarks.jobs bad-node
"""

import argparse

from benchmarks.jobs import bad_node, rate, real, scale

PARTS = {"rate": rate.compare, "latency": real.latency, "array": real.array, "scale": scale.measure}
PARTS["bad-node"] = bad_node.measure

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("part", choices=PARTS)
PARTS[parser.parse_args().part]()
