"""The root's answers to questions. It says `NotNow` while it may have yet to hear the truth."""

import random

from rackbank.scheduling.access import AccessControl
from rackbank.scheduling.allocator.admission import admitted
from rackbank.scheduling.allocator.directory import JobDirectory
from rackbank.scheduling.allocator.pool import Pool
from rackbank.scheduling.allocator.settling import Settling
from rackbank.scheduling.asking import as_problem
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.limits import COPIES
from rackbank.scheduling.staging.catalogue import Catalogue
from rackbank.scheduling.vms.directory import VmDirectory
from rackbank.scheduling.wire import data, jobs, vms
from rackbank.scheduling.wire.links import AskedOfRoot, Reply
from rackbank.topology.text.inputs import RackbankError


class Answers:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        permissions: AccessControl,
        rng: random.Random,
        pool: Pool,
        settling: Settling,
        catalogue: Catalogue,
    ) -> None:
        self._member, self._permissions, self._pool = member, permissions, pool
        self._settling, self._catalogue = settling, catalogue
        self.job_directory = JobDirectory(clock, rng, pool)
        self.vm_directory = VmDirectory(clock, outbox, rng, pool)

    def answer(self, question: AskedOfRoot) -> Reply:
        if isinstance(question, data.Route):
            return self._catalogue.route(question) if self._settling.is_settled() else jobs.NotNow()
        if isinstance(question, vms.Enrol | vms.Search):
            return self._look_up(question) if self._has_all_censuses() else jobs.NotNow()
        if isinstance(question, jobs.Apply):
            return self.job_directory.appoint(question)
        if isinstance(question, jobs.Find):
            found = self.job_directory.find(question)
            is_sure = (found and question.job) or self._has_all_listings()
            return jobs.Found(found) if is_sure else jobs.NotNow()
        return self._admit(question) if self._settling.is_settled() else jobs.NotNow()

    def _admit(self, admit: jobs.Admit) -> Reply:
        user = admit.user
        try:
            self._permissions.check(user, admit.need.service_class)
            need = admitted(self._pool, self._member.policy, admit)
            holders = (
                self.job_directory.choose_holders(user.uid, admit.avoid) if admit.is_job else {}
            )
        except RackbankError as error:
            return as_problem(error) if self._settling.may_refuse() else jobs.NotNow()
        if admit.is_job and len(holders) < COPIES and not self._settling.is_complete():
            return jobs.NotNow()
        return jobs.Admitted(need, holders)

    def _look_up(self, question: vms.Enrol | vms.Search) -> Reply:
        if isinstance(question, vms.Search):
            return self.vm_directory.search(question)
        if len(self._pool.nodes) < COPIES and not self._settling.is_complete():
            return jobs.NotNow()
        try:
            return vms.Enrolled(self.vm_directory.enrol(question))
        except RackbankError as error:
            return as_problem(error)

    def _has_all_listings(self) -> bool:
        sync, nodes = self.job_directory.sync, self._settling.nodes_to_wait_for()
        return self._settling.is_settled() and all(
            sync.serial_of(n.name) or not n.stock.listed for n in nodes
        )

    def _has_all_censuses(self) -> bool:
        sync, nodes = self.vm_directory.sync, self._settling.nodes_to_wait_for()
        return self._settling.is_settled() and all(
            sync.serial_of(n.name) or not n.stock.counted for n in nodes
        )
