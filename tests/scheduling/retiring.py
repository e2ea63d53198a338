"""Retires members of a simulated cluster, in the steps that `drain` and `members forget` take."""

from dataclasses import replace

from rackbank.hierarchy.wire.local import ForgetMembers
from rackbank.scheduling.local_requests import ReviewMembers
from rackbank.sims.jobs.schedulers import USER

OPERATOR = replace(USER, uid=0, name="root")


def review(cluster, *names, forget=False):
    return cluster.request(ReviewMembers(names, forget), user=OPERATOR)


def await_copies(cluster, *names, forget=False, limit=90):
    deadline = cluster.now + limit
    while (found := review(cluster, *names, forget=forget))["unsettled"]:
        assert cluster.now < deadline, f"the records of {names} are never copied"
        cluster.sleep(0.25)
    return found


def set_drained(cluster, names):
    via = cluster.running()[-1]
    documents = cluster.documents(via)
    text = replace(documents.modes, drained=frozenset(names)).text()
    cluster.publish(via, "mode", documents.full_version_of("mode")[0] + 1, text)


def forget(cluster, *names):
    """Forgets members that have been stopped."""
    cluster.seconds_until(cluster.is_one_tree)
    cluster.ask(cluster.running()[-1], ForgetMembers(names))
    return await_copies(cluster, *names, forget=True)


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
