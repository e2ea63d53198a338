{{- /* The only pod that has the operator key. It reaches the cluster by its node's agent's socket. */ -}}
{{- $name := include "rackbank.name" . -}}
# The kubelet caches the agents' ConfigMap, and could hand the Job the values from before.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rackbank.metadata" (list . "-apply") | nindent 2 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  {{- include "rackbank.files" . | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "rackbank.metadata" (list . "-apply") | nindent 2 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed,hook-succeeded
spec:
  backoffLimit: 1
  activeDeadlineSeconds: {{ int .Values.jobs.timeoutSeconds }}
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels:
        {{- include "rackbank.releaseLabels" . | nindent 8 }}
        app.kubernetes.io/component: apply
    spec:
      {{- include "rackbank.jobPod" . | nindent 6 }}
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "rackbank.agentLabels" . | nindent 18 }}
      containers:
        - name: apply
          {{- include "rackbank.image" . | nindent 10 }}
          command: [rackbank, chart, apply, /etc/rackbank-chart]
          # If its node's agent is broken, the second try may get another node.
          args: [--timeout={{ div (int .Values.jobs.timeoutSeconds) 3 }}]
          resources: {{ .Values.jobs.resources | toJson }}
          securityContext:
            runAsUser: 0
            seLinuxOptions:
              type: spc_t
            {{- include "rackbank.confined" . | nindent 12 }}
          volumeMounts:
            - {name: chart, mountPath: /etc/rackbank-chart, readOnly: true}
            - {name: cluster, mountPath: /etc/rackbank}
            - {name: sockets, mountPath: /run/rackbank, readOnly: true}
      volumes:
        - name: chart
          projected:
            defaultMode: 256  # 0400
            sources:
              - configMap: {name: {{ $name }}-apply}
              - secret: {name: {{ $name }}-cluster}
              - secret: {name: {{ $name }}-operator}
        - name: cluster
          emptyDir: {medium: Memory}
        - name: sockets
          hostPath: {path: /run/rackbank, type: DirectoryOrCreate}
