# For the OpenTelemetry Collector (contrib): spreads traces over several spanjudge servers, each trace whole on one.
# Run it with: SPANJUDGE_TOKEN=... otelcol-contrib --config shard-by-trace.yaml
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 127.0.0.1:4317
      http:
        endpoint: 127.0.0.1:4318

exporters:
  load_balancing: # `loadbalancing` in Collectors from before mid-2026
    routing_key: traceID # a span's log records hold its messages, so they must reach the same server
    resolver:
      static: # a fixed list, so that a server that is down keeps its traces
        hostnames:
          - spanjudge-1.example.com:4317
          - spanjudge-2.example.com:4317
    protocol:
      otlp: # over TLS; for servers without it, add `tls: {insecure: true}`
        timeout: 30s
        headers:
          authorization: Bearer ${env:SPANJUDGE_TOKEN}
        retry_on_failure:
          max_elapsed_time: 0s # never give up; a server stores a repeated span once

service:
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [load_balancing]
    logs:
      receivers: [otlp]
      exporters: [load_balancing]
