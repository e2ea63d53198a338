"""Retires members of a simulated cluster, in the steps that `drain` and `members forget` take."""

from dataclasses import replace

from rackbank.hierarchy.wire.local import ForgetMembers
from rackbank.scheduling.local_requests import ReviewMembers
from rackbank.sims.jobs.schedulers import USER

OPERATOR = replace(USER, uid=0, name="root")


def review(cluster, *names, forget=False, stopped=()):
    return cluster.request(ReviewMembers(names, forget, stopped), user=OPERATOR)


def await_copies(cluster, *names, limit=90, **fields):
    deadline = cluster.now + limit
    while (found := review(cluster, *names, **fields))["unsettled"]:
        assert cluster.now < deadline, f"the records of {names} are never copied"
        cluster.sleep(0.25)
    return found


def set_drained(cluster, names):
    via = cluster.running()[-1]
    documents = cluster.documents(via)
    text = replace(documents.modes, drained=frozenset(names)).text()
    cluster.publish(via, "mode", documents.full_version_of("mode")[0] + 1, text)


def forget(cluster, *names, force=False):
    """Forgets members that have been stopped."""
    cluster.seconds_until(cluster.is_one_tree)
    stopped = names if force else [n for n, s in cluster.states().items() if s == "left"]
    cluster.ask(cluster.running()[-1], ForgetMembers(names))
    return await_copies(cluster, *names, forget=True, stopped=tuple(stopped))


def retire(cluster, name, *, drain=True):
    if drain:
        set_drained(cluster, [name])
        await_copies(cluster, name)
    cluster.members.stop(name)
    cluster.schedulers.crash(name)
    return forget(cluster, name)


def renew(cluster, name):
    """Starts a machine with an empty disk in the place of one that was retired."""
    set_drained(cluster, [])
    cluster.members.wipe(name)
    cluster.members.start(name)
    cluster.seconds_until(cluster.is_one_tree)
    cluster.sleep(2)


def journals_of(cluster, job):
    """By running member that stores the job."""
    disks = {name: cluster.scheduler_hosts[name].disk for name in cluster.running()}
    return {n: bytes(d.journals.get(job, b"")) for n, d in disks.items() if job in d.records}


def forget_each_other(cluster, one, other):
    """Cuts two members off from all others and from each other, and has each forget the other."""
    cluster.partition([one])
    cluster.hosts[other].link.side = 2
    cluster.sleep(6)
    for via, name in ((one, other), (other, one)):
        cluster.schedulers.request(via, ReviewMembers((name,), True), lambda reply: None, OPERATOR)
    cluster.sleep(9)
