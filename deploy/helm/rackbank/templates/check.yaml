{{- /* A bad policy fails the install or upgrade before anything has changed. */ -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rackbank.metadata" (list . "-check") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  {{- include "rackbank.files" . | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "rackbank.metadata" (list . "-check") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ int .Values.jobs.timeoutSeconds }}
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels:
        {{- include "rackbank.releaseLabels" . | nindent 8 }}
        app.kubernetes.io/component: check
    spec:
      {{- include "rackbank.jobPod" . | nindent 6 }}
      containers:
        - name: check
          {{- include "rackbank.image" . | nindent 10 }}
          command: [rackbank, chart, check, /etc/rackbank-chart]
          resources: {{ .Values.jobs.resources | toJson }}
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            {{- include "rackbank.confined" . | nindent 12 }}
          volumeMounts:
            - {name: chart, mountPath: /etc/rackbank-chart, readOnly: true}
      volumes:
        - name: chart
          configMap: {name: {{ include "rackbank.name" . }}-check}
