"""Runs checks of what must hold under cgroup v2 and systemd. `run` starts this in a guest, as root.

Emulation is about twenty times slower than a real machine, so nothing here judges speed.
"""

import contextlib
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.guest.checks import (
    adoption,
    ansible_role,
    caps,
    dev_clusters,
    jobs,
    memory,
    no_harm,
    notices,
    one_machine,
    own_units,
    restarts,
    shipped_units,
    two_nodes,
)
from tests.guest.system import USER, run


def passes(check):
    folder = Path(tempfile.mkdtemp())
    run("chown", USER, folder)
    os.chdir(folder)
    os.environ["RACKBANK_CLUSTER"] = str(folder / "cluster")
    try:
        with contextlib.ExitStack() as cleanup:
            check(cleanup)
    except Exception:
        traceback.print_exc()
        for log in folder.glob("**/agent.log"):
            print(log, *log.read_text().splitlines()[-15:], sep="\n")
        print(run("journalctl", "--lines=40", "--output=cat").stdout)
        return False
    return True


def main(names):
    if not Path("/share/start").exists():
        sys.exit("these checks change the whole system; start them with tests/guest/run")
    modules = [dev_clusters, own_units, shipped_units, jobs, adoption, caps, memory, no_harm]
    modules += [notices, two_nodes, restarts, one_machine, ansible_role]
    named = [each for module in modules for each in vars(module).items()]
    checks = {n.removeprefix("check_"): f for n, f in named if n.startswith("check_")}
    names = names or list(checks)
    checks |= {n: f for n, f in named if n.startswith("measure_")}  # Benchmarks run only by name.
    if unknown := set(names) - checks.keys():
        sys.exit(f"no check is called {min(unknown)}; choose from {', '.join(checks)}")
    failed = []
    for name in names:
        print(name)
        started_at = time.monotonic()
        if not passes(checks[name]):
            failed.append(name)
        print(f"  {'FAILED' if name in failed else 'ok'} in {time.monotonic() - started_at:.0f} s")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


main(sys.argv[1:])
