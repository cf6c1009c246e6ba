# Prometheus rules for Lazaret. The thresholds are a start: fit them to your traffic.
groups:
  - name: lazaret
    # One group, so that the alerts see what the rules before them have just recorded.
    rules:
      # increase() misses the first step of a series that is born at 1, and a count that a restart
      # has set back and that has caught up since. So each of these takes, in this order: the whole
      # count of a hub that has just started, the whole count of a new series on a hub that was
      # already being scraped, or the increase.
      - record: lazaret:tasks:increase10m
        expr: |
          lazaret_tasks_total and on (job, instance) (time() - lazaret_start_time_seconds < 600)
          or (lazaret_tasks_total unless lazaret_tasks_total offset 10m)
            and on (job, instance) lazaret_start_time_seconds offset 10m
          or increase(lazaret_tasks_total[10m])
      - record: lazaret:refusals:increase10m
        expr: |
          lazaret_refusals_total and on (job, instance) (time() - lazaret_start_time_seconds < 600)
          or (lazaret_refusals_total unless lazaret_refusals_total offset 10m)
            and on (job, instance) lazaret_start_time_seconds offset 10m
          or increase(lazaret_refusals_total[10m])
      - record: lazaret:egress_blocks:increase10m
        expr: |
          lazaret_egress_blocks_total and on (job, instance) (time() - lazaret_start_time_seconds < 600)
          or (lazaret_egress_blocks_total unless lazaret_egress_blocks_total offset 10m)
            and on (job, instance) lazaret_start_time_seconds offset 10m
          or increase(lazaret_egress_blocks_total[10m])
      - record: lazaret:loop_interventions:increase10m
        expr: |
          lazaret_loop_interventions_total and on (job, instance) (time() - lazaret_start_time_seconds < 600)
          or (lazaret_loop_interventions_total unless lazaret_loop_interventions_total offset 10m)
            and on (job, instance) lazaret_start_time_seconds offset 10m
          or increase(lazaret_loop_interventions_total[10m])
      - record: lazaret:appraisals:increase10m
        expr: |
          lazaret_appraisals_total and on (job, instance) (time() - lazaret_start_time_seconds < 600)
          or (lazaret_appraisals_total unless lazaret_appraisals_total offset 10m)
            and on (job, instance) lazaret_start_time_seconds offset 10m
          or increase(lazaret_appraisals_total[10m])
      - record: lazaret:recordings:increase10m
        expr: |
          lazaret_recordings_total and on (job, instance) (time() - lazaret_start_time_seconds < 600)
          or (lazaret_recordings_total unless lazaret_recordings_total offset 10m)
            and on (job, instance) lazaret_start_time_seconds offset 10m
          or increase(lazaret_recordings_total[10m])
      - record: lazaret:replays:increase10m
        expr: |
          lazaret_replays_total and on (job, instance) (time() - lazaret_start_time_seconds < 600)
          or (lazaret_replays_total unless lazaret_replays_total offset 10m)
            and on (job, instance) lazaret_start_time_seconds offset 10m
          or increase(lazaret_replays_total[10m])
      - record: lazaret:sign_ins:increase10m
        expr: |
          lazaret_sign_ins_total and on (job, instance) (time() - lazaret_start_time_seconds < 600)
          or (lazaret_sign_ins_total unless lazaret_sign_ins_total offset 10m)
            and on (job, instance) lazaret_start_time_seconds offset 10m
          or increase(lazaret_sign_ins_total[10m])
      - record: lazaret:spans:increase10m
        expr: |
          lazaret_spans_total and on (job, instance) (time() - lazaret_start_time_seconds < 600)
          or (lazaret_spans_total unless lazaret_spans_total offset 10m)
            and on (job, instance) lazaret_start_time_seconds offset 10m
          or increase(lazaret_spans_total[10m])
      - record: lazaret:hook_answers:increase10m
        expr: |
          lazaret_hook_duration_seconds_count and on (job, instance) (time() - lazaret_start_time_seconds < 600)
          or (lazaret_hook_duration_seconds_count unless lazaret_hook_duration_seconds_count offset 10m)
            and on (job, instance) lazaret_start_time_seconds offset 10m
          or increase(lazaret_hook_duration_seconds_count[10m])
      - record: lazaret:recoveries:increase10m
        expr: |
          lazaret_recovery_seconds_count and on (job, instance) (time() - lazaret_start_time_seconds < 600)
          or (lazaret_recovery_seconds_count unless lazaret_recovery_seconds_count offset 10m)
            and on (job, instance) lazaret_start_time_seconds offset 10m
          or increase(lazaret_recovery_seconds_count[10m])

      - alert: LazaretDown
        expr: up == 0 and on (job, instance) last_over_time(lazaret_build_info[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.instance }} cannot be scraped. Check that the hub runs, read its standard error, and
            check the scrape's token.

      - alert: LazaretAbsent
        expr: absent(lazaret_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            No hub reports metrics. Check that one runs, that it has a [metrics] table, and that Prometheus
            finds it.

      - alert: LazaretStoreDown
        expr: lazaret_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.instance }} cannot read its store. Check the database, the way to it and the disk.

      - alert: LazaretRestarting
        expr: changes(lazaret_start_time_seconds[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} keeps starting again. Read its standard error, and check its memory limit.

      - alert: LazaretReplicaLost
        expr: sum by (job) (lazaret:recoveries:increase10m{from="lost_replica"}) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            A replica was lost, and its tasks were taken over. See who is left with `lazaret replica list`, and
            check its host.

      - alert: LazaretLogUnsigned
        expr: lazaret_log_lag_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            Log entries have been unsigned for {{ $value | humanizeDuration }}. Check the store, and read the
            hub's standard error.

      - alert: LazaretLogUnindexed
        expr: lazaret_log_lag_entries{stage="unindexed"} > 10000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The log's index on {{ $labels.instance }} is far behind. Check the disk of its state folder.

      - alert: LazaretTasksFailing
        expr: |
          sum by (job, agent) (lazaret:tasks:increase10m{state="failed"}) >= 5
          and sum by (job, agent) (lazaret:tasks:increase10m{state="failed"})
            / sum by (job, agent) (lazaret:tasks:increase10m) > 0.25
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            Over a quarter of {{ $labels.agent }}'s tasks fail. Find one with `lazaret task list`, and read
            `lazaret task show`.

      - alert: LazaretNearTaskLimit
        expr: lazaret_tasks_live / lazaret_tasks_limit > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} is close to `limits.tasks`. Raise it, add a replica, or give partners a
            budget of `tasks`.

      - alert: LazaretPoolEmpty
        expr: lazaret_pool_ready == 0 and lazaret_pool_size > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.agent }} has no warm sandbox. Run `lazaret doctor`; if its tier works, raise its `pool`.

      - alert: LazaretSandboxesSlow
        expr: histogram_quantile(0.95, sum by (job, tier, le) (rate(lazaret_sandbox_start_seconds_bucket[10m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Tasks wait {{ $value | humanizeDuration }} for a fresh sandbox on {{ $labels.tier }}. Raise the
            agents' `pool`, or add workers.

      - alert: LazaretResumesSlow
        expr: histogram_quantile(0.95, sum by (job, tier, le) (rate(lazaret_sandbox_resume_seconds_bucket[10m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Tasks wait {{ $value | humanizeDuration }} for a saved sandbox on {{ $labels.tier }}. Check the disk
            and the sizes of snapshots.

      - alert: LazaretGpuQuarantined
        expr: lazaret_gpus{state="quarantined"} > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            A GPU could not be reset. See `lazaret gpu list`, and lift the quarantine with `lazaret gpu clear`.

      - alert: LazaretQuotaNearlySpent
        expr: max by (job, whose, of) (lazaret_quota_use_ratio) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            One {{ $labels.whose }} has used {{ $value | humanizePercentage }} of its {{ $labels.of }}. Find it
            with `lazaret usage`, and raise the limit or let it run out.

      - alert: LazaretPartnerExpiring
        expr: min by (job) (lazaret_partner_expiry_seconds) - time() < 3 * 86400
        for: 10m
        labels: {severity: info}
        annotations:
          summary: >-
            A partner or issuer expires in {{ $value | humanizeDuration }}. Find it with `lazaret partner list`
            or `lazaret issuer list`, and renew it if it should stay.

      - alert: LazaretManyRefusals
        expr: sum by (job, code) (lazaret:refusals:increase10m) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Many requests are refused as {{ $labels.code }}. Search the log's refusals for a partner who needs
            help, or for a flood.

      - alert: LazaretManyEgressBlocks
        expr: sum by (job, agent) (lazaret:egress_blocks:increase10m) > 20
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.agent }} keeps trying what it may not. Read its denials with `lazaret log query`; then
            fix its rules or stop it.

      - alert: LazaretSecretMisdirected
        expr: sum by (job, agent) (lazaret:egress_blocks:increase10m{code="secret_wrong_host"}) > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.agent }} tried to send a secret to another host, and was stopped. Find the task with
            `lazaret log query`, and check its caller and the agent's code.

      - alert: LazaretLoopStopped
        expr: sum by (job, breaker) (lazaret:loop_interventions:increase10m) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            A task ran away and was stopped as {{ $labels.breaker }}. Find it with `lazaret log query`; a frozen
            one waits in `lazaret approval list`.

      - alert: LazaretHookFailing
        expr: sum by (job, hook) (lazaret:hook_answers:increase10m{verdict="failed"}) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            The hook {{ $labels.hook }} gave no verdict, which counts as a denial. Check it, and its `timeout`.

      - alert: LazaretHookSlow
        expr: histogram_quantile(0.95, sum by (job, hook, le) (rate(lazaret_hook_duration_seconds_bucket[10m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The hook {{ $labels.hook }} takes {{ $value | humanizeDuration }}. Speed it up, or narrow its
            `agents` and `effects`.

      - alert: LazaretApprovalWaiting
        expr: max by (job) (lazaret_approval_wait_seconds) > 600
        labels: {severity: warning}
        annotations:
          summary: >-
            An approval has waited {{ $value | humanizeDuration }}. Answer it in the console, or see `lazaret
            approval list`.

      - alert: LazaretAppraisalRejected
        expr: sum by (job, of) (lazaret:appraisals:increase10m{verdict="reject"}) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            The evidence of one {{ $labels.of }} was rejected. Read the failed check in the log before you
            change any policy.

      - alert: LazaretSimulatedEvidenceAccepted
        expr: sum by (job, of) (lazaret:appraisals:increase10m{verdict="accept",simulated="true"}) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            Simulated evidence was accepted, which proves nothing. Outside a trial, take `simulated` out of the
            policy's `roots`.

      - alert: LazaretRecordingIncomplete
        expr: sum by (job) (lazaret:recordings:increase10m{complete="false"}) > 0
        labels: {severity: info}
        annotations:
          summary: >-
            A recorded task cannot be replayed in full. Check the store, and whether the agent uses tunnels,
            WebSockets or over 64 MiB.

      - alert: LazaretReplayDiffered
        expr: sum by (job) (lazaret:replays:increase10m{result="different"}) > 0
        labels: {severity: info}
        annotations:
          summary: >-
            A replay differed from its recording. Run `lazaret task replay` again to see the first difference.

      - alert: LazaretSignInsRefused
        expr: sum by (job) (lazaret:sign_ins:increase10m{verdict="deny"}) > 10
        labels: {severity: warning}
        annotations:
          summary: >-
            Sign-ins to the console keep failing. Check the OpenID provider, and who can reach the operators'
            listener.

      - alert: LazaretSpansDropped
        expr: sum by (job) (lazaret:spans:increase10m{fate="dropped"}) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            Spans are being dropped. The hub's standard error says why; check the receiver and
            `traces.credential`.
