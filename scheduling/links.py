"""The list of all that one scheduler sends to another, grouped by the part that receives it.

A *link* is a one-way connection between two members. Its messages arrive in order or not at all.
The `To...` unions are one-way messages. The `...Request` unions get a `PeerReply`, by `rpc.py`.
"""

from dataclasses import dataclass

from rackbank.common.codec import Codec
from rackbank.common.rpc import ErrorReply
from rackbank.common.serialization import serialized_as
from rackbank.hierarchy.wire.messages import Count
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling.jobs import messages as jobs
from rackbank.scheduling.leases import messages as leases
from rackbank.scheduling.staging import messages as staging
from rackbank.scheduling.vms import messages as vms


@serialized_as("Query", request="question")
@dataclass(frozen=True, slots=True)
class RpcRequest:
    """The envelope of an encoded `PeerRequest`."""

    id: Count
    request: bytes


@serialized_as("Response")
@dataclass(frozen=True, slots=True)
class RpcResponse:
    """The envelope of an encoded `PeerReply`, with the id of its request."""

    id: Count
    reply: bytes


ToAllocator = (
    leases.NodeHeartbeat
    | leases.ShortHeartbeat
    | leases.AllocateRequest
    | leases.WithdrawRequest
    | leases.OfferResponse
    | jobs.JobSync
    | staging.InputBacklog
    | staging.CacheReport
    | vms.VmSync
    | vms.VmChanged
)
ToNode = leases.CreateLease | leases.EvictLease | leases.RenewLease | leases.ReleaseLease
ToOwner = leases.AllocateResponse | leases.LeaseStatus | leases.LeaseEnded
ToJobServer = jobs.AppendEntries | jobs.AppendEntriesReply
ToStager = staging.StageFile | staging.WantedFiles | staging.ThrottleUplink
ToVmServer = vms.UpdateVmRecord | vms.DropVmRecord | vms.ChangeReplicas
LinkMessage = (
    ToAllocator
    | ToNode
    | ToStager
    | ToOwner
    | ToJobServer
    | ToVmServer
    | leases.HeartbeatResponse
    | RpcRequest
    | RpcResponse
)

RootRequest = (
    jobs.AdmissionRequest
    | jobs.RequestElection
    | jobs.FindJobs
    | staging.FindFileSource
    | vms.RegisterVm
    | vms.FindVms
)
JobServerRequest = (
    jobs.StoreJob | jobs.ConfirmJob | jobs.RequestVote | jobs.WatchJob | jobs.AbortJob
)
StagerRequest = staging.CheckAccess | staging.FetchFile | staging.UploadOutput
VmServerRequest = (
    vms.RequestPromise
    | vms.AcceptVmRecord
    | vms.VmCommand
    | vms.PrepareInstance
    | vms.ReceiveMigration
    | vms.CommitHandover
    | vms.DeleteVmFiles
    | vms.ReadConsoleLog
)
PeerRequest = RootRequest | JobServerRequest | StagerRequest | VmServerRequest
PeerReply = (
    jobs.AdmissionReply
    | jobs.ElectionPermit
    | jobs.VoteReply
    | jobs.JobsFound
    | jobs.JobStatus
    | jobs.NotFound
    | jobs.RetryLater
    | staging.FileSources
    | staging.AccessGranted
    | staging.FileInfo
    | vms.VmRegistered
    | vms.VmsFound
    | vms.VmVote
    | vms.VmResult
    | vms.ConsoleChunk
    | vms.InstanceFailed
    | Done
    | ErrorReply
)

LINK_MESSAGES: Codec[LinkMessage] = Codec(LinkMessage)
PEER_REQUESTS: Codec[PeerRequest] = Codec(PeerRequest)
PEER_REPLIES: Codec[PeerReply] = Codec(PeerReply)
