"""The body of `rackbank demo`: the first test of the banking paper, on real processes.

It starts a temporary dev cluster, and charts each class's CPU time under plain weights and then
under banking. The command itself is in `dev.py`, which loads this module only to run it.
"""

import time
from collections import deque

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.dev.cluster import uninterruptible
from rackbank.agents.dev.loads import DevLoads, scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.clients.cli.output import SIGNALS_NOTICE
from rackbank.clients.cluster import Cluster
from rackbank.common.aliases import Json

POLICY = {"web": 0.6, "batch": 0.3, "research": 0.1}
LONE_CLASS, LONE_NODE = "research", "r2n2"
PHASES = {
    "static": ("Plain weights: the same 60/30/10 on every node", 1.0, 5.0),
    "banking": ("Banking: managers move each node's weights", 3.0, 6.0),
}
"""By mode: a title, the seconds left for settling, and the seconds then averaged."""
_FRAME_S = 0.25
_FRAMES_AVERAGED = 4
_BAR_CELLS = 50
_COLOURS = {"web": "blue", "batch": "magenta", "research": "green"}

Parts = dict[str, float]
"""A number for each class: its CPU-seconds, or its part of all of them."""


def run_demo(*, signals: bool, to_stderr: bool) -> Json:
    """Returns each class's part of the CPU time under each mode, by the kernel's counters."""
    console = Console(stderr=to_stderr, highlight=False, markup=False, soft_wrap=True)
    console.print("Starting four agents in two racks...")
    plan = make_plan(2, 2, None, signals=signals, pressure=True)
    with scratch_cluster(plan, EXAMPLE_POLICY) as (dev, loads):
        cluster = Cluster(dev.folder)
        status = cluster.status()
        seats = ", ".join(f"{m['member']} manages {m['domain']}" for m in status["managers"])
        console.print(f"They formed a tree over UDP: {seats}.")
        # These import modules and build validators, either of which can swallow an interrupt.
        with uninterruptible():
            uses_signals = dev.uses_signals()
            cluster.set_mode("static")
        result: Json = {"enforcer": "signals" if uses_signals else "cgroups"}
        if uses_signals:
            console.print(f"Note: {SIGNALS_NOTICE}.", style="yellow")
        for member in status["members"]:
            for name in POLICY:
                if name != LONE_CLASS or member["name"] == LONE_NODE:
                    loads.start(name, member["name"])
        loads.wait_until_running()
        console.print(f"web and batch are busy on every node; {LONE_CLASS}, only on {LONE_NODE}.")
        for mode, (title, settle_s, average_s) in PHASES.items():
            cluster.set_mode(mode)
            console.print(f"\n{title}", style="bold")
            result[mode] = _watch(console, loads, settle_s, average_s)
    plain, banked = result["static"][LONE_CLASS], result["banking"][LONE_CLASS]
    console.print(
        f"\n{LONE_CLASS} was promised {POLICY[LONE_CLASS]:.0%} of the cluster. Plain weights gave "
        f"it {plain:.1%}; banking gave it {banked:.1%}.",
        style="bold",
    )
    console.print("Figures are the kernel's counts of CPU time. Nothing is left running.")
    return result


def _watch(console: Console, loads: DevLoads, settle_s: float, average_s: float) -> Parts:
    """Draws the last second's shares as they change, and ends on their average."""
    settle_frames, frames = int(settle_s / _FRAME_S), int((settle_s + average_s) / _FRAME_S)
    recent = deque([loads.used_s()], maxlen=_FRAMES_AVERAGED + 1)
    settled = recent[0]
    with Live(console=console, auto_refresh=False, transient=True) as live:
        for frame in range(1, frames + 1):
            time.sleep(_FRAME_S)
            recent.append(loads.used_s())
            if frame == settle_frames:
                settled = recent[-1]
            parts = _parts(recent[0], recent[-1])
            if console.is_terminal:
                live.update(_chart(parts, f"now, at {frame * _FRAME_S:.0f} s"), refresh=True)
            elif frame % _FRAMES_AVERAGED == 0:
                figures = "  ".join(f"{name} {part:5.1%}" for name, part in parts.items())
                console.print(f"{frame * _FRAME_S:3.0f} s  {figures}")
    average = _parts(settled, recent[-1])
    console.print(_chart(average, f"last {average_s:.0f} s"))
    return average


def _parts(before: Parts, after: Parts) -> Parts:
    total = sum(after.values()) - sum(before.values()) or 1.0
    return {name: (after[name] - before[name]) / total for name in POLICY}


def _chart(parts: Parts, heading: str) -> Table:
    table = Table(box=None, header_style="dim")
    table.add_column("class")
    table.add_column("policy", justify="right")
    table.add_column(heading, justify="right", width=11)
    table.add_column(no_wrap=True)
    for name, part in parts.items():
        bar = Text("#" * round(part * _BAR_CELLS), style=_COLOURS[name])
        table.add_row(name, f"{POLICY[name]:.0%}", f"{part:.1%}", bar)
    return table
