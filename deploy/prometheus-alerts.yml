# Alerting rules for vllm-structured-plugin. Name this file under `rule_files` in prometheus.yml.
# The thresholds are starting points. docs/operating.md explains each limit.
groups:
  - name: vllm-structured-plugin
    rules:
      - alert: StructuredOutputRequestsFailed
        expr: sum by (job, instance) (increase(structured_plugin_requests_failed_total[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Requests on {{ $labels.instance }} could not be constrained to their end.
          description: Each request's error names the cause, which is usually an ambiguous grammar.

      - alert: StructuredOutputOverloaded
        expr: >
          sum by (job, instance) (rate(structured_plugin_refusals_total{reason="busy"}[5m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} answers constrained requests with HTTP 503."
          description: >
            Too many compiles are waiting, or compile processes are being lost.
            Find the client that sends slow constraints, or lower compile_timeout_s.

      - alert: StructuredOutputCompileFailed
        expr: >
          sum by (job, instance, reason)
          (increase(structured_plugin_refusals_total{reason=~"crash|timeout"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: A compile on {{ $labels.instance }} ended in a {{ $labels.reason }}.
          description: >
            The log names the request. Report a crash.
            After a timeout, simplify the constraint or raise compile_timeout_s.

      - alert: StructuredOutputRefusalsJumped
        expr: >
          sum by (job, instance, reason)
          (increase(structured_plugin_refusals_total{reason!~"busy|crash|timeout"}[1h]))
          > 10 + 3 * sum by (job, instance, reason)
          (increase(structured_plugin_refusals_total[1h] offset 1h))
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refuses far more requests as {{ $labels.reason }}."
          description: A client may have changed. Run `vllm-structured check` on its requests.

      - alert: StructuredOutputRelaxingJumped
        expr: >
          sum by (job, instance) (increase(structured_plugin_relaxed_constraints_total[1h]))
          > 10 + 3 * sum by (job, instance)
          (increase(structured_plugin_relaxed_constraints_total[1h] offset 1h))
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} enforces far more requests only in part."
          description: The log names the tools, and the keywords that were dropped.

      - alert: StructuredOutputCompilesSlow
        expr: >
          histogram_quantile(0.99,
          sum by (job, instance, le) (rate(structured_plugin_compile_seconds_bucket[10m]))) > 5
        for: 15m
        labels:
          severity: info
        annotations:
          summary: Compiles on {{ $labels.instance }} take over half of the default compile_timeout_s.
          description: Simplify the slow constraints, or raise compile_timeout_s before they fail.

      # Set the threshold to the time of your model's step.
      - alert: StructuredOutputMasksSlow
        expr: >
          histogram_quantile(0.99,
          sum by (job, instance, le) (rate(structured_plugin_fill_seconds_bucket[10m]))) > 0.03
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Masks hold up the steps on {{ $labels.instance }}.
          description: >
            Look for ambiguous grammars, constraints that run on a grammar library,
            and sets in the literal reading.

      - alert: StructuredOutputMaskTableThrashing
        expr: rate(structured_plugin_mask_table_clears_total[5m]) > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The mask table on {{ $labels.instance }} fills up every few seconds.
          description: Raise cache_bytes, unless most schemas are sent only once.

      - alert: StructuredOutputDeviceTableThrashing
        expr: rate(structured_plugin_device_table_clears_total[5m]) > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The GPU's table of masks on {{ $labels.instance }} fills up every few seconds.
          description: Raise device_table_bytes.

      - alert: StructuredOutputDraftAutomatonThrashing
        expr: rate(structured_plugin_draft_map_clears_total[5m]) > 0.1
        for: 15m
        labels:
          severity: info
        annotations:
          summary: The draft automaton on {{ $labels.instance }} fills up every few seconds.
          description: >
            Fewer drafts are accepted. There are too many schemas, or too many values of cache_salt.
