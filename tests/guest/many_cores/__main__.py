"""Runs the many-core cases, and prints a Markdown table. `run` starts this in a guest, as root."""

import argparse
import contextlib
import sys
import time
import traceback

from tests.guest.many_cores import cases, machine
from tests.guest.many_cores.rig import COLUMNS, Rig, print_row
from tests.guest.system import POLICY

CASES = {n.removeprefix("case_"): f for n, f in vars(cases).items() if n.startswith("case_")}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="tests/guest/many_cores/run")
    parser.add_argument("kernel")
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--period", type=float, default=1.0, help="the agents', in seconds")
    parser.add_argument("--noise-windows", type=int, default=3)
    parser.add_argument("--tolerance", type=float, default=1.0, help="points, or the noise if more")
    parser.add_argument("--tries", type=int, default=1, help="windows in which a case may pass")
    parser.add_argument("--dry-run", action="store_true", help="only check the arguments")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"no case is called {min(unknown)}; choose from {', '.join(CASES)}")
    if arguments.tries < 1:
        parser.error("--tries is 1 or more")
    return arguments


def run_case(rig, name):
    """Returns the details of an error, to be printed after the table."""
    try:
        with contextlib.ExitStack() as cleanup:
            CASES[name](rig, cleanup)
    except Exception:
        rig.report(name, [], ["see below"])
        details = [name, traceback.format_exc(), *(rig.agents.logs() if rig.agents else [])]
        rig.stop_agents()
        return details
    return []


def main(arguments):
    if not machine.FILES.exists():
        sys.exit("these cases take CPUs off line; start them with tests/guest/many_cores/run")
    assert machine.running_kernel() == arguments.kernel, machine.running_kernel()
    rig = Rig(machine.prepare(), arguments.period, arguments.tolerance, arguments.tries)
    classes = " / ".join(POLICY)
    print(f"\n{arguments.kernel}: {rig.cpus} CPUs, a period of {rig.period_s:g} s; {classes}\n")
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    if arguments.noise_windows:
        cases.use_two_nodes(rig)  # They are idle, but their load on the host is part of the noise.
        rig.measure_noise(arguments.noise_windows)
        rig.measure_kernel(arguments.noise_windows)
    errors = [line for name in arguments.cases or CASES for line in run_case(rig, name)]
    summary = f"The tolerance was {rig.tolerance_points:.2f} points."
    print("", f"{summary} The guest ran for {time.monotonic():.0f} s.", *errors, sep="\n")
    rig.stop_agents()
    sys.exit(rig.has_failed)


if not (arguments := parse_arguments()).dry_run:
    main(arguments)
