"""All that goes over a link between two members. Messages on it arrive in order, or not at all."""

from dataclasses import dataclass

from rackbank.common.codec import Codec
from rackbank.hierarchy.wire.messages import Count
from rackbank.hierarchy.wire.requests import Done, Problem
from rackbank.scheduling.wire import data, jobs, leases, vms


@dataclass(frozen=True, slots=True)
class Query:
    id: Count
    question: bytes


@dataclass(frozen=True, slots=True)
class Response:
    id: Count
    reply: bytes


ToAllocator = (
    leases.Stock
    | leases.Turnover
    | leases.Ask
    | leases.Withdraw
    | leases.Choose
    | jobs.Listing
    | data.Backlog
    | data.Advert
    | vms.Census
    | vms.Rumour
)
ToNode = leases.Book | leases.Evict | leases.Direct | leases.Release
ToOwner = leases.Verdict | leases.Account | leases.Over
ToHolder = jobs.Append | jobs.Appended
ToStager = data.Stage | data.Interest | data.MakeWay
ToVmRouter = vms.Update | vms.Forget | vms.Rehold
Message = (
    ToAllocator
    | ToNode
    | ToStager
    | ToOwner
    | ToHolder
    | ToVmRouter
    | leases.Guidance
    | Query
    | Response
)

AskedOfRoot = jobs.Admit | jobs.Apply | jobs.Find | data.Route | vms.Enrol | vms.Search
AskedOfHolder = jobs.Hold | jobs.Confirm | jobs.Claim | jobs.Watch | jobs.Cancel
AskedOfStager = data.Vouch | data.Borrow | data.Deliver
AskedOfVmRouter = (
    vms.Promise
    | vms.Accept
    | vms.Obey
    | vms.Prepare
    | vms.Load
    | vms.Bequeath
    | vms.Bury
    | vms.Peek
)
Question = AskedOfRoot | AskedOfHolder | AskedOfStager | AskedOfVmRouter
Reply = (
    jobs.Admitted
    | jobs.Appointment
    | jobs.Vote
    | jobs.Found
    | jobs.Seen
    | jobs.Missing
    | jobs.NotNow
    | data.Directions
    | data.Sighting
    | data.Loan
    | vms.Enrolled
    | vms.Entries
    | vms.Ballot
    | vms.Outcome
    | vms.Excerpt
    | vms.Unable
    | Done
    | Problem
)

MESSAGES: Codec[Message] = Codec(Message)
QUESTIONS: Codec[Question] = Codec(Question)
REPLIES: Codec[Reply] = Codec(Reply)
