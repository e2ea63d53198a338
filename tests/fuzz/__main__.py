"""Fuzzes the decoders, and the member behind them, with atheris.

    python -m tests.fuzz [--seconds 240] [TARGET…]

What it finds is written to findings/, where `test_findings.py` replays it from then on.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

NAMES = "datagram", "stream", "state_file", "foreign_policy", "job_request"
UNWATCHED = ["rackbank.sims", "rackbank.banking"]
"""They have few branches on the input, and watching them halves the speed."""


def fuzz(name, seconds):
    # In Python, the parser shows the fuzzer its branches.
    os.environ["MSGPACK_PUREPYTHON"] = "1"
    import atheris

    unwatched = [] if name == "foreign_policy" else UNWATCHED  # Its readers are in banking.
    with atheris.instrument_imports(include=["rackbank", "msgpack"], exclude=unwatched):
        from tests.fuzz.examples import examples
        from tests.fuzz.mutating import mutate_values
        from tests.fuzz.targets import TARGETS

    def mutate(data, size_max, seed):
        changed = mutate_values(data, seed) if seed % 4 else None
        return changed if changed and len(changed) <= size_max else atheris.Mutate(data, size_max)

    with tempfile.TemporaryDirectory(prefix="rackbank-corpus-") as corpus:
        for number, example in enumerate(examples()[name]):
            Path(corpus, str(number)).write_bytes(example)
        findings = Path(__file__).with_name("findings")
        findings.mkdir(exist_ok=True)
        flags = [f"-max_total_time={seconds}", f"-artifact_prefix={findings}/{name}-"]
        flags += ["-timeout=10", "-close_fd_mask=2", "-max_len=8192"]
        atheris.Setup([sys.argv[0], *flags, corpus], TARGETS[name], custom_mutator=mutate)
        atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(NAMES))
    parser.add_argument("--seconds", type=int, default=240, help="for each target")
    options = parser.parse_args()
    if len(options.targets) == 1:
        fuzz(options.targets[0], options.seconds)
    # The fuzzer ends its process, so each target needs its own.
    command = [sys.executable, "-m", __package__, f"--seconds={options.seconds}"]
    sys.exit(max(subprocess.call([*command, name]) for name in options.targets or NAMES))


if __name__ == "__main__":
    main()
