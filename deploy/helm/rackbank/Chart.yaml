apiVersion: v2
name: rackbank
description: Cluster-wide CPU shares and ceilings for namespaces, on real use
type: application
version: 0.6.0
appVersion: "0.6.0"
keywords: [cpu, cgroups, fair-share, multi-tenancy]
