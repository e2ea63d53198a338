"""Every message that one scheduler sends to another, grouped by the part that receives it.

A *link* is a one-way connection between two members. Its messages arrive in order or not at all.
The `To...` unions are one-way messages. The `...Request` unions get a `PeerReply`, by `rpc.py`.
"""

from rackbank.common.codec import Codec, Malformed
from rackbank.common.rpc import ErrorReply
from rackbank.common.serialization import message
from rackbank.hierarchy.wire.messages import Count
from rackbank.hierarchy.wire.requests import Done
from rackbank.scheduling.jobs import messages as jobs
from rackbank.scheduling.jobs import orders
from rackbank.scheduling.jobs.orders import (
    CopyJob,
    DropJob,
    ParkJob,
    ReplaceReplica,
    StopJob,
    UndoReplacement,
)
from rackbank.scheduling.leases import messages as leases
from rackbank.scheduling.staging import messages as staging
from rackbank.scheduling.vms import messages as vms


@message("Query", request="question")
class RpcRequest:
    """The envelope of an encoded `PeerRequest`."""

    id: Count
    request: bytes


@message("Response")
class RpcResponse:
    """The envelope of an encoded `PeerReply`, with the id of its request."""

    id: Count
    reply: bytes


_Heartbeat = leases.NodeHeartbeat | leases.ShortHeartbeat
_FromOwner = leases.AllocateRequest | leases.WithdrawRequest | leases.OfferResponse
_ToDirectory = jobs.JobSync | vms.VmSync | vms.VmChanged | staging.CacheReport
ToAllocator = _Heartbeat | _FromOwner | staging.InputBacklog | _ToDirectory
ToNode = leases.CreateLease | leases.EvictLease | leases.RenewLease | leases.ReleaseLease
ToOwner = leases.AllocateResponse | leases.LeaseStatus | leases.LeaseEnded
RepairOrder = ReplaceReplica | UndoReplacement | CopyJob | DropJob | StopJob | ParkJob
ToJobServer = jobs.AppendEntries | jobs.AppendEntriesReply | RepairOrder
ToStager = staging.StageFile | staging.WantedFiles | staging.ThrottleUplink
ToVmServer = vms.UpdateVmRecord | vms.DropVmRecord | vms.ChangeReplicas
_ToPart = ToAllocator | ToNode | ToStager | ToOwner | ToJobServer | ToVmServer
LinkMessage = _ToPart | leases.HeartbeatResponse | RpcRequest | RpcResponse

_LookUp = jobs.FindJobs | vms.FindVms | staging.FindFileSource | jobs.ReviewReplicas
_FromReplica = jobs.RequestElection | leases.JudgeFailure
RootRequest = jobs.AdmissionRequest | vms.RegisterVm | _FromReplica | _LookUp
_FromJobFrontend = jobs.StoreJob | jobs.ConfirmJob | jobs.WatchJob | jobs.AbortJob
JobServerRequest = _FromJobFrontend | jobs.RequestVote | orders.FetchJob | orders.FetchRecord
StagerRequest = staging.CheckAccess | staging.FetchFile | staging.UploadOutput
_ToVmReplica = vms.RequestPromise | vms.AcceptVmRecord | vms.VmCommand
_ToVmHost = vms.PrepareInstance | vms.DeleteVmFiles | vms.ReadConsoleLog
VmServerRequest = _ToVmReplica | _ToVmHost | vms.ReceiveMigration | vms.CommitHandover
PeerRequest = RootRequest | JobServerRequest | StagerRequest | VmServerRequest

_ToReplica = jobs.ElectionPermit | leases.FailureVerdict
_RootReply = jobs.AdmissionReply | jobs.JobsFound | vms.VmsFound | _ToReplica
_JobReply = jobs.VoteReply | jobs.JobStatus | jobs.NotFound | orders.JobChunk | jobs.ReplicaReview
_StagingReply = staging.FileSources | staging.AccessGranted | staging.FileInfo
_VmReply = vms.VmRegistered | vms.VmVote | vms.VmResult | vms.ConsoleChunk | vms.InstanceFailed
PeerReply = _RootReply | _JobReply | _StagingReply | _VmReply | jobs.RetryLater | Done | ErrorReply

LINK_MESSAGES: Codec[LinkMessage] = Codec(LinkMessage)
PEER_REQUESTS: Codec[PeerRequest] = Codec(PeerRequest)
PEER_REPLIES: Codec[PeerReply] = Codec(PeerReply)
LARGE_REQUEST_BYTES = 64 << 10
"""A larger request, such as a job with thousands of inputs, is decoded in a thread."""


def decode_request(data: bytes) -> PeerRequest | None:
    """None if it is malformed, or of a later release."""
    try:
        return PEER_REQUESTS.decode(data)
    except Malformed:
        return None
