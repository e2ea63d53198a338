"""Opens the enforcer that the options and the machine allow, adopting work where it may."""

import os
from functools import partial

from rackbank.agents.adoption.adopter import Adopter
from rackbank.agents.adoption.setter import restore_all
from rackbank.agents.adoption.subtree import Bounds, Subtree, log_fault
from rackbank.agents.adoption.survey import Surveyor
from rackbank.agents.adoption.systemd import Systemd
from rackbank.agents.daemon.inquiries import Inquiries
from rackbank.agents.daemon.logs import log
from rackbank.agents.daemon.options import Options
from rackbank.agents.state import State
from rackbank.agents.work import Enforcer
from rackbank.agents.work.by_cgroups import CgroupEnforcer
from rackbank.agents.work.home import Home, label_of, settle, vacate
from rackbank.agents.work.mounts import find_cgroup
from rackbank.banking.adoption.matching import adopts
from rackbank.hierarchy.signed.shelf import Shelf
from rackbank.topology.text.inputs import Failure


def open_enforcer(
    options: Options, state: State, shelf: Shelf
) -> tuple[Enforcer | None, Inquiries]:
    if options.manager_only:
        return None, Inquiries(shelf, "it is manager-only")
    reason = "asked for"
    if options.signals != "always":
        try:
            own, home = _open_cgroups(options, state)
        except Failure as error:
            if options.signals == "never":
                raise
            reason = str(error).partition(";")[0]
        else:
            return _adopting(own, home, options, state, shelf)
    from rackbank.agents.work.by_signals import SignalEnforcer  # Only this needs psutil.

    log.warning("enforcing_by_signals", reason=reason)
    cpus = options.cpus or float(os.cpu_count() or 1)
    enforcer = SignalEnforcer(cpus, options.pinned, state.record.work, state.record_work)
    return enforcer, Inquiries(shelf, "it has no cgroups")


def _open_cgroups(options: Options, state: State) -> tuple[CgroupEnforcer, Home]:
    label = label_of(state.record.cluster_id, options.name)
    home = settle(label, options.cgroup, Home.find(label, state.record.work))
    try:
        enforcer = CgroupEnforcer(
            home, cpus=options.cpus, pinned=options.pinned, use_pressure=options.use_pressure
        )
    except OSError as error:
        vacate(home)
        raise Failure(f"{home.work.cpu}: {error}; see that the agent may write there") from None
    state.record_work(home.record())
    has_pressure = options.use_pressure and home.work.waiting_s() is not None
    log.info(
        "enforcing_by_cgroups",
        version=home.cgroup.version,
        path=home.work.cpu,
        waiting_from="pressure" if has_pressure else "schedstat",
    )
    return enforcer, home


def _adopting(
    own: CgroupEnforcer, home: Home, options: Options, state: State, shelf: Shelf
) -> tuple[Enforcer, Inquiries]:
    if excuse := _why_not_adopt(options):
        state.record.adopts_under = None
        if adopts(shelf.policy):
            log.warning("not_adopting", reason=excuse)
        restore_all(state.path, log_fault)  # An earlier start may have adopted.
        return own, Inquiries(shelf, excuse)
    root = state.record.adopts_under = options.adopt_under or "/"
    new_surveyor = partial(Surveyor.of_this_machine, root, [home.cgroup, find_cgroup()])
    surveyor = new_surveyor()
    cpu_ids = options.pinned or frozenset(os.sched_getaffinity(0))
    bounds = Bounds(
        own.cpus, cpu_ids, options.use_pressure, surveyor.path_of(home.work), not home.is_scope
    )
    subtree = Subtree(surveyor, bounds, state.path, Systemd())
    return Adopter(own, subtree, shelf), Inquiries(shelf, new_surveyor)


def _why_not_adopt(options: Options) -> str | None:
    if options.no_adopt:
        return "it was started with --no-adopt, or by `dev up`"
    if options.adopt_under:
        return None
    if options.cpus or options.pinned:
        return "--cpus or --pin gives it only a part of the machine; name that with --adopt-under"
    if os.geteuid():
        return "it doesn't run as root"
    try:
        find_cgroup(path="/")
    except Failure:
        return "it can't see the root cgroup; name one that it can with --adopt-under"
    return None
