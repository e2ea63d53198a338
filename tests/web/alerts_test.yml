# For `promtool test rules`.
rule_files: [../../deploy/monitoring/alerts.yml]
tests:
  - name: a short class is told of through a takeover, and a served or tiny one is not
    interval: 1m
    input_series:
      - { series: 'rackbank_cluster_capacity_cpus{job="rackbank",instance="a"}', values: 100x20 stale }
      - { series: 'rackbank_class_target_cpus{job="rackbank",instance="a",class="short",leaf="true"}', values: 30x20 stale }
      - { series: 'rackbank_class_usage_cpus{job="rackbank",instance="a",class="short",leaf="true"}', values: 20x20 stale }
      - { series: 'rackbank_cluster_capacity_cpus{job="rackbank",instance="b"}', values: _x21 100x20 }
      - { series: 'rackbank_class_target_cpus{job="rackbank",instance="b",class="short",leaf="true"}', values: _x21 30x20 }
      - { series: 'rackbank_class_usage_cpus{job="rackbank",instance="b",class="short",leaf="true"}', values: _x21 20x20 }
      - { series: 'rackbank_class_target_cpus{job="rackbank",instance="b",class="served",leaf="true"}', values: 60x40 }
      - { series: 'rackbank_class_usage_cpus{job="rackbank",instance="b",class="served",leaf="true"}', values: 57x40 }
      - { series: 'rackbank_class_target_cpus{job="rackbank",instance="b",class="tiny",leaf="true"}', values: 0.5x40 }
      - { series: 'rackbank_class_usage_cpus{job="rackbank",instance="b",class="tiny",leaf="true"}', values: 0x40 }
    alert_rule_test:
      - eval_time: 25m
        alertname: RackbankClassBelowTarget
        exp_alerts:
          - exp_labels: { severity: warning, job: rackbank, class: short }
            exp_annotations:
              summary: short gets 10 CPUs less than its target.
              description: Run `rackbank explain short`.

  - name: a lasting hog is told of through a takeover, and a brief one or a capped class is not
    interval: 1m
    input_series:
      - { series: 'rackbank_class_state{job="rackbank",instance="a",class="bio/ana",state="hogging"}', values: 1x15 stale }
      - { series: 'rackbank_class_state{job="rackbank",instance="b",class="bio/ana",state="hogging"}', values: _x17 1x23 stale }
      - { series: 'rackbank_class_state{job="rackbank",instance="b",class="bio/bo",state="hogging"}', values: _x17 1x10 stale }
      - { series: 'rackbank_class_state{job="rackbank",instance="b",class="bio/cy",state="capped"}', values: 1x60 }
      - { series: 'rackbank_cluster_classes{job="rackbank",instance="b",state="short"}', values: 2x60 }
    alert_rule_test:
      - { eval_time: 20m, alertname: RackbankLastingHog }
      - eval_time: 35m
        alertname: RackbankLastingHog
        exp_alerts:
          - exp_labels: { severity: warning, job: rackbank, class: bio/ana }
            exp_annotations:
              summary: bio/ana has been hogging rackbank for half an hour.
              description: Run `rackbank explain bio/ana` and `rackbank top --by user`.
      - { eval_time: 50m, alertname: RackbankLastingHog }
      - { eval_time: 20m, alertname: RackbankClassesShort }
      - eval_time: 35m
        alertname: RackbankClassesShort
        exp_alerts:
          - exp_labels: { severity: info, job: rackbank }
            exp_annotations:
              summary: "Classes of rackbank that get well under their due: 2."
              description: The status page and `rackbank top` list them.

  - name: two roots are a partition, and what both export is not added up
    interval: 1m
    input_series:
      - { series: 'rackbank_member_seat_term{job="rackbank",instance="a",domain="/"}', values: 1x15 }
      - { series: 'rackbank_member_seat_term{job="rackbank",instance="b",domain="/"}', values: 2x15 }
      - { series: 'rackbank_cluster_members{job="rackbank",instance="a",state="dead"}', values: 3x15 }
      - { series: 'rackbank_cluster_members{job="rackbank",instance="b",state="dead"}', values: 3x15 }
    promql_expr_test:
      - eval_time: 15m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - { labels: '{alertname="RackbankPartitioned"}', value: 1 }
          - { labels: '{alertname="RackbankMembersMissing"}', value: 1 }
    alert_rule_test:
      - eval_time: 15m
        alertname: RackbankMembersMissing
        exp_alerts:
          - exp_labels: { severity: warning, job: rackbank }
            exp_annotations:
              summary: "Members of rackbank that are dead or can't be reached: 3."
              description: Start them again, or run `rackbank members forget` for those that are gone for good.

  - name: a sound cluster sets nothing off, and each fault sets off its own alert
    interval: 1m
    input_series:
      - { series: 'up{job="rackbank",instance="a"}', values: 1x20 0x20 }
      - { series: 'rackbank_cluster_capacity_cpus{job="rackbank",instance="a"}', values: 100x20 stale }
      - { series: 'rackbank_cluster_policy_conflicts{job="rackbank",instance="b"}', values: 0x20 1x20 }
      - { series: 'rackbank_member_seat_term{job="rackbank",instance="b",domain="/"}', values: 1x20 2+1x20 }
      - { series: 'rackbank_member_ready{job="rackbank",instance="b"}', values: 1x20 0x20 }
      - { series: 'rackbank_member_disk_failing{job="rackbank",instance="b"}', values: 0x20 1x20 }
      - { series: 'rackbank_node_unhealthy{job="rackbank",instance="b"}', values: 0x20 1x20 }
      - { series: 'rackbank_member_policy_version{job="rackbank",instance="b"}', values: 1x40 }
      - { series: 'rackbank_member_policy_version{job="rackbank",instance="c"}', values: 1x20 2x20 }
      - { series: 'rackbank_member_dropped_total{job="rackbank",instance="b",reason="forged"}', values: 1x20 1+60x20 }
    promql_expr_test:
      - { eval_time: 20m, expr: ALERTS, exp_samples: [] }
      - eval_time: 40m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - { labels: '{alertname="RackbankAgentDown"}', value: 1 }
          - { labels: '{alertname="RackbankDiskFailing"}', value: 1 }
          - { labels: '{alertname="RackbankMemberNotReady"}', value: 1 }
          - { labels: '{alertname="RackbankNoClusterFigures"}', value: 1 }
          - { labels: '{alertname="RackbankNodeUnhealthy"}', value: 1 }
          - { labels: '{alertname="RackbankPolicyBehind"}', value: 1 }
          - { labels: '{alertname="RackbankPolicyConflict"}', value: 1 }
          - { labels: '{alertname="RackbankRootFlapping"}', value: 1 }
          - { labels: '{alertname="RackbankTrafficRejected"}', value: 1 }
