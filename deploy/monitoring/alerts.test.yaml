# promtool test rules alerts.test.yaml
#
# There is a sample each minute, and each test looks at minute 25. `_x19 1x20` is a series that is born at 1.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: LazaretDown fires
    interval: 1m
    input_series:
      - &info {series: 'lazaret_build_info', values: 1x40}
      - &old {series: 'lazaret_start_time_seconds', values: -3600x40}
      - {series: 'up', values: 1x19 0x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretDown"}', value: 1}]
  - name: LazaretDown stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'up', values: 1x22 0 1x16}
      - {series: 'up{job="other"}', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretAbsent fires
    interval: 1m
    input_series:
      - *old
      - {series: 'lazaret_build_info', values: 1x9 stale}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretAbsent"}', value: 1}]
  - name: LazaretAbsent stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretStoreDown fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_store_up', values: 1x19 0x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretStoreDown"}', value: 1}]
  - name: LazaretStoreDown stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_store_up', values: 1x24 0 1x14}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretRestarting fires
    interval: 1m
    input_series:
      - *info
      - {series: 'lazaret_start_time_seconds', values: 0x4 300x4 600x4 900x25}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretRestarting"}', value: 1}]
  - name: LazaretRestarting stays quiet
    interval: 1m
    input_series:
      - *info
      - {series: 'lazaret_start_time_seconds', values: 0x9 600x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretReplicaLost fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_recovery_seconds_count{from="lost_replica"}', values: _x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretReplicaLost"}', value: 1}]
  - name: LazaretReplicaLost stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_recovery_seconds_count{from="start"}', values: _x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretLogUnsigned fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_log_lag_seconds', values: 0x19 90+60x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretLogUnsigned"}', value: 1}]
  - name: LazaretLogUnsigned stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_log_lag_seconds', values: 1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretLogUnindexed fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_log_lag_entries{stage="unindexed"}', values: 20000x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretLogUnindexed"}', value: 1}]
  - name: LazaretLogUnindexed stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_log_lag_entries{stage="unindexed"}', values: 0x19 20000x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretTasksFailing fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_tasks_total{agent="a",state="failed"}', values: _x19 5x20}
      - {series: 'lazaret_tasks_total{agent="a",state="completed"}', values: 0+1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretTasksFailing"}', value: 1}]
  - name: LazaretTasksFailing stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_tasks_total{agent="a",state="failed"}', values: _x19 5x20}
      - {series: 'lazaret_tasks_total{agent="a",state="completed"}', values: 0+10x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretNearTaskLimit fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_tasks_live', values: 95x40}
      - {series: 'lazaret_tasks_limit', values: 100x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretNearTaskLimit"}', value: 1}]
  - name: LazaretNearTaskLimit stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_tasks_live', values: 80x40}
      - {series: 'lazaret_tasks_limit', values: 100x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretPoolEmpty fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_pool_ready{agent="a"}', values: 0x40}
      - {series: 'lazaret_pool_size{agent="a"}', values: 2x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretPoolEmpty"}', value: 1}]
  - name: LazaretPoolEmpty stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_pool_ready{agent="a"}', values: 0x40}
      - {series: 'lazaret_pool_size{agent="a"}', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretSandboxesSlow fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_sandbox_start_seconds_bucket{tier="process",le="1"}', values: 0x40}
      - {series: 'lazaret_sandbox_start_seconds_bucket{tier="process",le="30"}', values: 0+10x40}
      - {series: 'lazaret_sandbox_start_seconds_bucket{tier="process",le="+Inf"}', values: 0+10x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretSandboxesSlow"}', value: 1}]
  - name: LazaretSandboxesSlow stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_sandbox_start_seconds_bucket{tier="process",le="1"}', values: 0+10x40}
      - {series: 'lazaret_sandbox_start_seconds_bucket{tier="process",le="30"}', values: 0+10x40}
      - {series: 'lazaret_sandbox_start_seconds_bucket{tier="process",le="+Inf"}', values: 0+10x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretResumesSlow fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_sandbox_resume_seconds_bucket{tier="process",le="1"}', values: 0x40}
      - {series: 'lazaret_sandbox_resume_seconds_bucket{tier="process",le="30"}', values: 0+10x40}
      - {series: 'lazaret_sandbox_resume_seconds_bucket{tier="process",le="+Inf"}', values: 0+10x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretResumesSlow"}', value: 1}]
  - name: LazaretResumesSlow stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_sandbox_resume_seconds_bucket{tier="process",le="1"}', values: 0+10x40}
      - {series: 'lazaret_sandbox_resume_seconds_bucket{tier="process",le="30"}', values: 0+10x40}
      - {series: 'lazaret_sandbox_resume_seconds_bucket{tier="process",le="+Inf"}', values: 0+10x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretGpuQuarantined fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_gpus{state="quarantined"}', values: _x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretGpuQuarantined"}', value: 1}]
  - name: LazaretGpuQuarantined stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_gpus{state="leased"}', values: 1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretQuotaNearlySpent fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_quota_use_ratio{whose="partner",of="tasks"}', values: 0.95x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretQuotaNearlySpent"}', value: 1}]
  - name: LazaretQuotaNearlySpent stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_quota_use_ratio{whose="partner",of="tasks"}', values: 0.5x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretPartnerExpiring fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_partner_expiry_seconds', values: 86400x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretPartnerExpiring"}', value: 1}]
  - name: LazaretPartnerExpiring stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_partner_expiry_seconds', values: 864000x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretManyRefusals fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_refusals_total{code="rate_limited"}', values: 0+100x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretManyRefusals"}', value: 1}]
  - name: LazaretManyRefusals stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_refusals_total{code="rate_limited"}', values: 0+10x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretManyEgressBlocks fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_egress_blocks_total{agent="a",code="no_rule"}', values: _x19 21x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretManyEgressBlocks"}', value: 1}]
  - name: LazaretManyEgressBlocks stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_egress_blocks_total{agent="a",code="no_rule"}', values: _x19 3x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretSecretMisdirected fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_egress_blocks_total{agent="a",code="secret_wrong_host"}', values: _x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretSecretMisdirected"}', value: 1}]
  - name: LazaretSecretMisdirected stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_egress_blocks_total{agent="a",code="secret_wrong_host"}', values: 1x40}
      - {series: 'lazaret_egress_blocks_total{agent="a",code="no_rule"}', values: _x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretLoopStopped fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_loop_interventions_total{breaker="loop_detected"}', values: 0x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretLoopStopped"}', value: 1}]
  - name: LazaretLoopStopped stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_loop_interventions_total{breaker="loop_detected"}', values: 4x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretHookFailing fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_hook_duration_seconds_count{hook="h",verdict="failed"}', values: _x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretHookFailing"}', value: 1}]
  - name: LazaretHookFailing stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_hook_duration_seconds_count{hook="h",verdict="deny"}', values: _x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretHookSlow fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_hook_duration_seconds_bucket{hook="h",le="1"}', values: 0x40}
      - {series: 'lazaret_hook_duration_seconds_bucket{hook="h",le="30"}', values: 0+10x40}
      - {series: 'lazaret_hook_duration_seconds_bucket{hook="h",le="+Inf"}', values: 0+10x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretHookSlow"}', value: 1}]
  - name: LazaretHookSlow stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_hook_duration_seconds_bucket{hook="h",le="1"}', values: 0+10x40}
      - {series: 'lazaret_hook_duration_seconds_bucket{hook="h",le="30"}', values: 0+10x40}
      - {series: 'lazaret_hook_duration_seconds_bucket{hook="h",le="+Inf"}', values: 0+10x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretApprovalWaiting fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_approval_wait_seconds', values: 0+60x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretApprovalWaiting"}', value: 1}]
  - name: LazaretApprovalWaiting stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_approval_wait_seconds', values: 120x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretAppraisalRejected fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_appraisals_total{of="caller",verdict="reject",simulated="false"}', values: _x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretAppraisalRejected"}', value: 1}]
  - name: LazaretAppraisalRejected stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_appraisals_total{of="caller",verdict="accept",simulated="false"}', values: _x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretSimulatedEvidenceAccepted fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_appraisals_total{of="caller",verdict="accept",simulated="true"}', values: _x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretSimulatedEvidenceAccepted"}', value: 1}]
  - name: LazaretSimulatedEvidenceAccepted stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_appraisals_total{of="caller",verdict="accept",simulated="false"}', values: _x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretRecordingIncomplete fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_recordings_total{complete="false"}', values: 0x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretRecordingIncomplete"}', value: 1}]
  - name: LazaretRecordingIncomplete stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_recordings_total{complete="true"}', values: 0x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretReplayDiffered fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_replays_total{result="different"}', values: 0x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretReplayDiffered"}', value: 1}]
  - name: LazaretReplayDiffered stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_replays_total{result="same"}', values: 0x19 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretSignInsRefused fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_sign_ins_total{verdict="deny"}', values: 0x19 20x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretSignInsRefused"}', value: 1}]
  - name: LazaretSignInsRefused stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_sign_ins_total{verdict="deny"}', values: 0x19 2x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: LazaretSpansDropped fires
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_spans_total{fate="dropped"}', values: 0+5x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretSpansDropped"}', value: 1}]
  - name: LazaretSpansDropped stays quiet
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_spans_total{fate="dropped"}', values: 0x19 5x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: a later step of a series counts too
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_egress_blocks_total{agent="a",code="secret_wrong_host"}', values: 1x19 2x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretSecretMisdirected"}', value: 1}]
  - name: so does one just after a restart, though the count is as before
    interval: 1m
    input_series:
      - *info
      - {series: 'lazaret_egress_blocks_total{agent="a",code="secret_wrong_host"}', values: 1x40}
      - {series: 'lazaret_start_time_seconds', values: -3600x19 1200x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="LazaretSecretMisdirected"}', value: 1}]
  - name: an old count is no news to a Prometheus that has just begun to scrape
    interval: 1m
    input_series:
      - *info
      - {series: 'lazaret_egress_blocks_total{agent="a",code="secret_wrong_host"}', values: _x19 1x20}
      - {series: 'lazaret_start_time_seconds', values: _x19 -3600x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []
  - name: an event is forgotten after ten minutes
    interval: 1m
    input_series:
      - *info
      - *old
      - {series: 'lazaret_egress_blocks_total{agent="a",code="secret_wrong_host"}', values: _x5 1x35}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []
