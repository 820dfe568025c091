# For the OpenTelemetry Collector (contrib): spreads traces over two spanjudge servers, each trace whole on one.
# Run it with: SPANJUDGE_TOKEN=... otelcol-contrib --config shard-by-trace.yaml
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 127.0.0.1:4317
        max_recv_msg_size_mib: 64 # what a server takes; the Collector's default is 4
      http:
        endpoint: 127.0.0.1:4318
        max_request_body_size: 67108864

# The last hex digit of the trace id picks the server. A span's log records hold its messages, so they follow the same
# rule. For another server, add an exporter, two pipelines, and a route with its share of the digits in both tables.
connectors:
  routing/traces:
    table:
      - context: span
        condition: &first_half IsMatch(trace_id.string, "^.{31}[0-7]")
        pipelines: [traces/1]
    default_pipelines: [traces/2]
  routing/logs:
    table:
      - context: log
        condition: *first_half
        pipelines: [logs/1]
    default_pipelines: [logs/2]

exporters: # over TLS; for a server without it, add `tls: {insecure: true}`
  otlp_grpc/1: # `otlp/1` in older Collectors
    endpoint: spanjudge-1.example.com:4317
    timeout: 30s
    headers: &token
      authorization: Bearer ${env:SPANJUDGE_TOKEN}
    retry_on_failure: &never_give_up
      max_elapsed_time: 0s # the default drops a request after 5 minutes; a server stores a repeated span once
    sending_queue: &on_disk
      storage: file_storage # the Collector acknowledges a request once it is queued
      queue_size: 100000 # requests; past that, senders are refused
  otlp_grpc/2:
    endpoint: spanjudge-2.example.com:4317
    timeout: 30s
    headers: *token
    retry_on_failure: *never_give_up
    sending_queue: *on_disk

extensions:
  file_storage:
    directory: collector-queue # holds prompts, before any redaction
    create_directory: true
    fsync: true

service:
  extensions: [file_storage]
  pipelines:
    traces: {receivers: [otlp], exporters: [routing/traces]}
    traces/1: {receivers: [routing/traces], exporters: [otlp_grpc/1]}
    traces/2: {receivers: [routing/traces], exporters: [otlp_grpc/2]}
    logs: {receivers: [otlp], exporters: [routing/logs]}
    logs/1: {receivers: [routing/logs], exporters: [otlp_grpc/1]}
    logs/2: {receivers: [routing/logs], exporters: [otlp_grpc/2]}
