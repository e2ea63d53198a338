# The cluster's series move to another instance when the root changes hands, so every rule about
# them first takes `max by (job, …)`. That also makes scraping several members for them harmless.
groups:
  - name: rackbank-cluster
    rules:
      - alert: RackbankNoClusterFigures
        expr: count by (job) (rackbank_member_ready) unless count by (job) (rackbank_cluster_capacity_cpus)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No agent of {{ $labels.job }} exports the cluster's figures.
          description: The tree has no root, or the root isn't scraped. Run `rackbank status`.

      - alert: RackbankPartitioned
        expr: count by (job) (rackbank_member_seat_term{domain="/"}) > 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} has {{ $value }} roots."
          description: Each side applies the policy to its own capacity. Repair the network between them.

      - alert: RackbankRootFlapping
        expr: delta(max by (job) (rackbank_member_seat_term{domain="/"})[15m:1m]) > 5
        labels: { severity: warning }
        annotations:
          summary: The root of {{ $labels.job }} keeps changing hands.
          description: Run `rackbank events`, and `rackbank doctor` on the members that it names.

      - alert: RackbankMembersMissing
        expr: sum by (job) (max by (job, state) (rackbank_cluster_members{state=~"suspect|dead|unlisted"})) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Members of {{ $labels.job }} that are dead or can't be reached: {{ $value }}."
          description: Start them again, or run `rackbank members forget` for those that are gone for good.

      - alert: RackbankPolicyConflict
        expr: max by (job) (rackbank_cluster_policy_conflicts) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A policy of {{ $labels.job }} lost to one that was applied at the same time.
          description: Run `rackbank policy history`.

      # By over a tenth of its target and over 1% of the cluster, on average. A target never
      # exceeds demand, so an idle class doesn't set this off. A template's name stands for the sum of
      # its instances that have no series of their own.
      - alert: RackbankClassBelowTarget
        expr: |
          avg_over_time(max by (job, class) (rackbank_class_target_cpus{leaf="true"} - rackbank_class_usage_cpus)[10m:30s])
            > 0.1 * avg_over_time(max by (job, class) (rackbank_class_target_cpus)[10m:30s])
            > on (job) group_left 0.01 * max by (job) (rackbank_cluster_capacity_cpus)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.class }} gets {{ $value | humanize }} CPUs less than its target."
          description: Run `rackbank explain {{ $labels.class }}`.

      # For 27 minutes of the last 30, so that neither a change of root nor a pause hides a hog.
      - alert: RackbankLastingHog
        expr: count_over_time(max by (job, class) (rackbank_class_state{state="hogging"})[30m:1m]) >= 27
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.class }} has been hogging {{ $labels.job }} for half an hour."
          description: Run `rackbank explain {{ $labels.class }}` and `rackbank top --by user`.

      # Judged against the class's own due, so it also finds those too small for RackbankClassBelowTarget.
      - alert: RackbankClassesShort
        expr: max by (job) (rackbank_cluster_classes{state="short"}) > 0
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "Classes of {{ $labels.job }} that get well under their due: {{ $value }}."
          description: The status page and `rackbank top` list them.

  - name: rackbank-members
    rules:
      - alert: RackbankAgentDown
        expr: up{job=~"rackbank.*"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} doesn't answer."
          description: Its work runs on, but isn't steered. Run `rackbank doctor` there.

      - alert: RackbankMemberNotReady
        expr: rackbank_member_ready == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has no place in the tree."
          description: Run `rackbank doctor` there.

      - alert: RackbankPolicyBehind
        expr: rackbank_member_policy_version < on (job) group_left max by (job) (rackbank_member_policy_version)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} still holds version {{ $value }} of the policy."
          description: It is cut off, or its release can't read the latest. Read its log.

      - alert: RackbankDiskFailing
        expr: rackbank_member_disk_failing == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} can't store what the operator has signed."
          description: It goes on enforcing. Free or repair the disk of its state folder.

      - alert: RackbankNodeUnhealthy
        expr: rackbank_node_unhealthy == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} takes no new jobs or VMs."
          description: Its health check fails, or its disk is nearly full. Run `rackbank doctor` there.

      - alert: RackbankTrafficRejected
        expr: rate(rackbank_member_dropped_total{reason=~"forged|other_cluster|other_version"}[5m]) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps dropping messages as {{ $labels.reason }}."
          description: Its log names the sender, which may hold a wrong or retired key.
