"""A simulated cluster that times its jobs, and the charts."""

from dataclasses import dataclass

from matplotlib.figure import Figure

from benchmarks.common import CHARTS
from rackbank.scheduling.jobs.messages import JobSpec
from rackbank.scheduling.local_requests import SubmitJob
from tests.scheduling.cluster import JobCluster, command, need

OURS, BASELINE = "#1f6fb2", "#a6a6a6"
_LOOK_S = 0.05


@dataclass
class Timed:
    submitted_at: float
    id: str = ""
    seconds: float | None = None
    """From its submission to its last result."""


class Bench(JobCluster):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.schedulers.after_step = None
        self.timed, self._replicas = [], {}

    def plan(self, after_s, seconds, *, inputs=(), tasks=1, speculate=False, wanted=None):
        def answered(reply):
            timed.id = reply.data["id"]
            self._replicas[timed.id] = timed, reply.data["holders"]

        task = command(seconds)._replace(is_watched=speculate)
        plan = JobSpec("task", wanted or need(), task, tasks * (len(inputs) or 1), inputs=inputs)
        self.timed.append(timed := Timed(self.now + after_s))
        asking = self.schedulers.request, self.running()[-1], SubmitJob(plan), answered
        self.world.clock.at(timed.submitted_at, *asking)
        return timed

    def finish_all(self, only=None):
        while any(each.seconds is None for each in only or self.timed):
            self.world.clock.run_until(self.now + _LOOK_S)
            for job, (timed, replicas) in list(self._replicas.items()):
                for name in replicas:
                    if kept := self.scheduler_hosts[name].scheduler.job_server.finished.get(job):
                        assert kept.progress.state == "succeeded", kept.progress
                        timed.seconds = self.now - timed.submitted_at
                        del self._replicas[job]
                        break


def draw_bars(name, panels, ours):
    """Each panel is a title and its values by label. Labels that start with `ours` stand out."""
    rows = max(map(len, panels.values()))
    figure = Figure(figsize=(4.2 * len(panels), 0.9 + 0.32 * rows), layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, values) in zip(all_axes, panels.items(), strict=True):
        colours = [OURS if label.startswith(ours) else BASELINE for label in values]
        bars = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(bars, fmt=lambda v: f"{v:,.0f}" if v >= 100 else f"{v:.3g}", padding=3)
        axes.set_title(title, loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.set_xticks([])
        axes.margins(x=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(CHARTS / f"{name}.png", dpi=100)
