"""The systemd units that a machine needs, which no glob or inherited rule adopts."""

import fnmatch
import re

SYSTEM_SERVICES = [
    *("ssh", "sshd", "ssh@*", "sshd@*", "dropbear", "getty@*", "serial-getty@*", "console-getty"),
    *("systemd-*", "dbus", "dbus-broker", "polkit", "auditd", "rsyslog", "syslog-ng", "irqbalance"),
    *("NetworkManager*", "networking", "ifup@*", "wpa_supplicant", "firewalld", "multipathd"),
    *("chrony", "chronyd", "ntp", "ntpd", "ntpsec", "sssd*", "nscd", "nslcd", "munge", "iscsid"),
    *("dropbear@*", "unbound", "winbind", "gssproxy", "dhcpcd", "frr", "bird", "watchdog"),
    # Storage.
    *("rpcbind", "rpc-statd*", "rpc-gssd", "rpc-svcgssd", "nfsdcld", "autofs"),
    *("nfs-server", "nfs-mountd", "nfs-idmapd", "nfs-blkmap", "nfs-common", "nfs-ganesha"),
    *("gpfs", "mmfs*", "mmsdrserv", "mmccrmonitor", "mmsysmon", "lnet", "lustre", "beegfs-*"),
    *("ceph-mon@*", "ceph-osd@*", "ceph-mds@*", "ceph-mgr@*", "ceph-fuse@*", "ceph-*@mon.*"),
    *("ceph-*@osd.*", "ceph-*@mds.*", "ceph-*@mgr.*", "glusterd", "glusterfsd", "drbd", "drbd@*"),
    *("drbd-reactor", "o2cb", "openafs-client", "lvmlockd", "dm-event", "mdmonitor", "mdmon@*"),
    *("zfs-zed", "opensm", "openibd", "ovs-vswitchd", "ovsdb-server"),
    # Membership and fencing, where a late heartbeat gets the machine evicted or reset.
    *("corosync", "corosync-qdevice", "corosync-qnetd", "pacemaker", "pacemaker_remote", "sbd"),
    *("dlm", "sanlock", "wdmd", "fence_virtd", "ctdb", "keepalived", "heartbeat", "watchdog-mux"),
    *("pve-cluster", "pve-ha-crm", "pve-ha-lrm", "etcd", "etcd-member", "consul", "zookeeper"),
    # What runs containers, VMs and jobs, but not the work that it runs.
    *("docker", "containerd", "crio", "cri-docker", "libvirtd", "virtqemud", "virtlockd"),
    *("kubelet", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"),
    *("k3s", "k3s-agent", "rke2-server", "rke2-agent", "k0scontroller", "k0sworker", "nomad"),
    *("snap.microk8s.daemon-*", "slurmd", "slurmctld", "slurmdbd"),
]
"""The services needed to log in to a machine, repair it, and keep it in its clusters. Only an exact
name adopts one."""
_ORDINARY_WORK = ("systemd-nspawn@*", "systemd-vmspawn@*", "systemd-coredump@*")
"""These run users' work, though a pattern above finds them."""
_PROTECTED = re.compile(
    "|".join(
        fnmatch.translate(pattern)
        for pattern in (
            *(f"{name}.service" for name in SYSTEM_SERVICES),
            *("user-0.slice", "*.socket", "*.mount", "*.swap"),
            # These are empty between logins, and would then look like any other slice.
            *(f"system-{name}.slice" for name in ("ssh", "sshd", "getty", r"serial\x2dgetty")),
        )
    )
)


def is_protected(name: str) -> bool:
    is_work = any(fnmatch.fnmatchcase(name, pattern) for pattern in _ORDINARY_WORK)
    return bool(_PROTECTED.match(name)) and not is_work
