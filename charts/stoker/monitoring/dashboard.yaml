# A Grafana dashboard. The chart turns it into JSON.
uid: stoker
title: Stoker
schemaVersion: 39
refresh: 30s
time: {from: now-3h, to: now}
templating:
  list:
    - {name: source, label: Prometheus, type: datasource, query: prometheus}
    - name: dataset
      label: Dataset
      type: query
      datasource: &source {type: prometheus, uid: "${source}"}
      query: label_values(stoker_opens_total, dataset)
      refresh: 2
      multi: true
      includeAll: true
      allValue: .*
panels:
  - title: Share of time that a pod waits
    type: timeseries
    datasource: *source
    gridPos: {"x": 0, "y": 0, w: 12, h: 8}
    fieldConfig: {defaults: {unit: percentunit, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{reader}}: {{cause}}"
        expr: >-
          topk(20, sum by (reader, cause) (rate(stoker_wait_seconds_total{dataset=~"$dataset"}[$__rate_interval])))
  - title: Where readers' bytes come from
    type: timeseries
    datasource: *source
    gridPos: {"x": 12, "y": 0, w: 12, h: 8}
    fieldConfig: {defaults: {unit: Bps, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{origin}}"
        expr: >-
          sum by (origin) (rate(stoker_read_bytes_total{dataset=~"$dataset"}[$__rate_interval]))
  - title: Hit rate of opens
    type: timeseries
    datasource: *source
    gridPos: {"x": 0, "y": 8, w: 12, h: 8}
    fieldConfig: {defaults: {unit: percentunit, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{dataset}}"
        expr: >-
          sum by (dataset) (rate(stoker_opens_total{dataset=~"$dataset", result="hit"}[$__rate_interval]))
          / sum by (dataset) (rate(stoker_opens_total{dataset=~"$dataset"}[$__rate_interval]))
  - title: Share of each Dataset that is cached
    type: timeseries
    datasource: *source
    gridPos: {"x": 12, "y": 8, w: 12, h: 8}
    fieldConfig: {defaults: {unit: percentunit, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{dataset}}"
        expr: >-
          sum by (dataset) (stoker_dataset_owned_bytes{dataset=~"$dataset"})
          / max by (dataset) (stoker_dataset_bytes{dataset=~"$dataset"})
  - title: Requests to the store
    type: timeseries
    datasource: *source
    gridPos: {"x": 0, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: reqps, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{kind}}"
        expr: >-
          sum by (kind) (rate(stoker_store_requests_total{dataset=~"$dataset"}[$__rate_interval]))
  - title: Bytes not read from the store
    type: timeseries
    datasource: *source
    gridPos: {"x": 12, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: Bps, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{dataset}}"
        expr: >-
          sum by (dataset) (rate(stoker_saved_bytes_total{dataset=~"$dataset"}[$__rate_interval]))
  - title: Cache in use
    type: timeseries
    datasource: *source
    gridPos: {"x": 0, "y": 24, w: 12, h: 8}
    fieldConfig: {defaults: {unit: percentunit, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{node}}: {{medium}}"
        expr: >-
          sum by (node, medium) (stoker_cache_used_bytes) / sum by (node, medium) (stoker_cache_size_bytes)
  - title: Evictions
    type: timeseries
    datasource: *source
    gridPos: {"x": 12, "y": 24, w: 12, h: 8}
    fieldConfig: {defaults: {unit: Bps, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{dataset}}"
        expr: >-
          sum by (dataset) (rate(stoker_evicted_bytes_total{dataset=~"$dataset"}[$__rate_interval]))
  - title: Pending uploads
    type: timeseries
    datasource: *source
    gridPos: {"x": 0, "y": 32, w: 12, h: 8}
    fieldConfig: {defaults: {unit: bytes, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{dataset}}"
        expr: >-
          sum by (dataset) (stoker_pending_upload_bytes{dataset=~"$dataset"})
  - title: Failed calls
    type: timeseries
    datasource: *source
    gridPos: {"x": 12, "y": 32, w: 12, h: 8}
    fieldConfig: {defaults: {unit: ops, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{dataset}}"
        expr: >-
          sum by (dataset) (rate(stoker_errors_total{dataset=~"$dataset"}[$__rate_interval]))
  - title: Mounts
    type: timeseries
    datasource: *source
    gridPos: {"x": 0, "y": 40, w: 12, h: 8}
    fieldConfig: {defaults: {unit: none, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{state}}"
        expr: >-
          sum by (state) (stoker_mounts)
  - title: Pods seen by the webhook
    type: timeseries
    datasource: *source
    gridPos: {"x": 12, "y": 40, w: 12, h: 8}
    fieldConfig: {defaults: {unit: ops, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{result}}"
        expr: >-
          sum by (result) (rate(stoker_admissions_total[$__rate_interval]))
