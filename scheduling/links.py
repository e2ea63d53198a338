"""All that goes over a link between two members. Messages on it arrive in order, or not at all."""

from dataclasses import dataclass

from rackbank.common.codec import Codec
from rackbank.common.rpc import Problem
from rackbank.common.serialization import serialized_as
from rackbank.hierarchy.wire.messages import Count
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling.jobs import messages as jobs_messages
from rackbank.scheduling.leases import messages as leases_messages
from rackbank.scheduling.staging import messages as staging_messages
from rackbank.scheduling.vms import messages as vms_messages


@serialized_as("Query", request="question")
@dataclass(frozen=True, slots=True)
class RpcRequest:
    id: Count
    request: bytes


@serialized_as("Response")
@dataclass(frozen=True, slots=True)
class RpcResponse:
    id: Count
    reply: bytes


ToAllocator = (
    leases_messages.NodeHeartbeat
    | leases_messages.ShortHeartbeat
    | leases_messages.AllocateRequest
    | leases_messages.WithdrawRequest
    | leases_messages.OfferResponse
    | jobs_messages.JobSync
    | staging_messages.InputBacklog
    | staging_messages.CacheReport
    | vms_messages.VmSync
    | vms_messages.VmChanged
)
ToNode = (
    leases_messages.CreateLease
    | leases_messages.EvictLease
    | leases_messages.RenewLease
    | leases_messages.ReleaseLease
)
ToOwner = (
    leases_messages.AllocateResponse | leases_messages.LeaseStatus | leases_messages.LeaseEnded
)
ToJobServer = jobs_messages.AppendEntries | jobs_messages.AppendEntriesReply
ToStager = (
    staging_messages.StageFile | staging_messages.WantedFiles | staging_messages.ThrottleUplink
)
ToVmServer = vms_messages.UpdateVmRecord | vms_messages.DropVmRecord | vms_messages.ChangeReplicas
LinkMessage = (
    ToAllocator
    | ToNode
    | ToStager
    | ToOwner
    | ToJobServer
    | ToVmServer
    | leases_messages.HeartbeatResponse
    | RpcRequest
    | RpcResponse
)

RootRequest = (
    jobs_messages.AdmissionRequest
    | jobs_messages.RequestElection
    | jobs_messages.FindJobs
    | staging_messages.FindFileSource
    | vms_messages.RegisterVm
    | vms_messages.FindVms
)
JobServerRequest = (
    jobs_messages.StoreJob
    | jobs_messages.ConfirmJob
    | jobs_messages.RequestVote
    | jobs_messages.WatchJob
    | jobs_messages.AbortJob
)
StagerRequest = (
    staging_messages.CheckAccess | staging_messages.FetchFile | staging_messages.UploadOutput
)
VmServerRequest = (
    vms_messages.RequestPromise
    | vms_messages.AcceptVmRecord
    | vms_messages.VmCommand
    | vms_messages.PrepareInstance
    | vms_messages.ReceiveMigration
    | vms_messages.CommitHandover
    | vms_messages.DeleteVmFiles
    | vms_messages.ReadConsoleLog
)
PeerRequest = RootRequest | JobServerRequest | StagerRequest | VmServerRequest
PeerReply = (
    jobs_messages.AdmissionReply
    | jobs_messages.ElectionPermit
    | jobs_messages.VoteReply
    | jobs_messages.JobsFound
    | jobs_messages.JobStatus
    | jobs_messages.NotFound
    | jobs_messages.RetryLater
    | staging_messages.FileSources
    | staging_messages.AccessGranted
    | staging_messages.FileInfo
    | vms_messages.VmRegistered
    | vms_messages.VmsFound
    | vms_messages.VmVote
    | vms_messages.VmResult
    | vms_messages.ConsoleChunk
    | vms_messages.InstanceFailed
    | Done
    | Problem
)

LINK_MESSAGES: Codec[LinkMessage] = Codec(LinkMessage)
PEER_REQUESTS: Codec[PeerRequest] = Codec(PeerRequest)
PEER_REPLIES: Codec[PeerReply] = Codec(PeerReply)
