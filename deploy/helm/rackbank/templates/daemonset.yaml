{{- $name := include "rackbank.name" . }}
{{- $flags := list "--chart=/etc/rackbank-chart" "--kubernetes-node=$(NODE_NAME)" "--address=$(HOST_IP)" }}
{{- $flags = append $flags (printf "--http=%s:%d" .Values.http.host (int .Values.http.port)) }}
{{- $flags = concat $flags (list "--http-token-file=/etc/rackbank-chart/token") .Values.extraArgs }}
{{- $hasAppArmorField := semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "rackbank.metadata" (list . "") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "rackbank.agentLabels" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        {{- merge (include "rackbank.agentLabels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        # The policy and the mode are left out, since they change without a restart.
        checksum/settings: {{ include "rackbank.settings" . | sha256sum | quote }}
        {{- if not $hasAppArmorField }}
        container.apparmor.security.beta.kubernetes.io/agent: unconfined
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      # A member keeps its address across restarts, and needs neither DNS nor the pods' network.
      hostNetwork: true
      # Demand is read from other pods' threads, and the cleanup process must outlive the container.
      hostPID: true
      enableServiceLinks: false
      # An agent that is told to stop first restores every weight and quota.
      terminationGracePeriodSeconds: 120
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      imagePullSecrets: {{ .Values.imagePullSecrets | toJson }}
      nodeSelector: {{ .Values.nodeSelector | toJson }}
      affinity: {{ .Values.affinity | toJson }}
      tolerations: {{ .Values.tolerations | toJson }}
      containers:
        - name: agent
          {{- include "rackbank.image" . | nindent 10 }}
          command: [rackbank, agent]
          args:
            {{- toYaml $flags | nindent 12 }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: DBUS_SYSTEM_BUS_ADDRESS
              value: unix:path=/run/dbus/system_bus_socket
            # For `rackbank doctor`.
            - name: RACKBANK_FLAGS
              value: {{ join " " $flags | quote }}
          ports:
            - {name: members-udp, containerPort: {{ int .Values.port }}, protocol: UDP}
            - {name: members-tcp, containerPort: {{ int .Values.port }}, protocol: TCP}
            - {name: http, containerPort: {{ int .Values.http.port }}, protocol: TCP}
          # The probes are patient, since the nodes that need an agent are the saturated ones.
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
          resources: {{ .Values.resources | toJson }}
          securityContext:
            runAsUser: 0  # Root owns the cgroups' files, so writing them needs no capability.
            {{- if .Values.privileged }}
            privileged: true
            readOnlyRootFilesystem: true
            {{- else }}
            {{- include "rackbank.confined" . | nindent 12 }}
            # The runtimes' default profiles keep a container from the system bus and the host's files.
            seLinuxOptions:
              type: spc_t
            {{- if $hasAppArmorField }}
            appArmorProfile:
              type: Unconfined
            {{- end }}
            {{- end }}
          volumeMounts:
            - {name: chart, mountPath: /etc/rackbank-chart, readOnly: true}
            - {name: cluster, mountPath: /etc/rackbank}
            - {name: state, mountPath: /var/lib/rackbank}
            - {name: sockets, mountPath: /run/rackbank}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: systemd, mountPath: /run/systemd}
            - {name: bus, mountPath: /run/dbus, readOnly: true}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: chart
          projected:
            defaultMode: 256  # 0400
            sources:
              - configMap: {name: {{ $name }}}
              - secret:
                  name: {{ $name }}-cluster
                  items:
                    - {key: cluster.key, path: cluster.key}
                    - {key: operator.pem, path: operator.pem}
              - secret:
                  name: {{ $name }}-http
                  items:
                    - {key: token, path: token}
        - name: cluster
          emptyDir: {medium: Memory}
        - name: state
          hostPath: {path: {{ .Values.stateDirectory | quote }}, type: DirectoryOrCreate}
        - name: sockets
          hostPath: {path: /run/rackbank, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        # On a node without systemd, these two are empty.
        - name: systemd
          hostPath: {path: /run/systemd, type: DirectoryOrCreate}
        - name: bus
          hostPath: {path: /run/dbus, type: DirectoryOrCreate}
        - name: pod-logs
          hostPath: {path: /var/log/pods, type: DirectoryOrCreate}
        - name: tmp
          emptyDir: {}
