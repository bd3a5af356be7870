version: "2"

run:
  build-tags: [clients, root]
  allow-parallel-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - makezero
    - nolintlint
    - unconvert
    - wastedassign
  settings:
    depguard:
      # The layers of docs/architecture.md, lowest first. Each rule lists the folders below its layer.
      rules:
        wire:
          files: ["${base-path}/config/**", "${base-path}/internal/**", "!$test"]
          deny: [{pkg: github.com/flotilla-kv/flotilla/wire, desc: a folder imports only the folders below it}]
        storage:
          files: ["${base-path}/config/**", "${base-path}/internal/**", "${base-path}/wire/**", "!$test"]
          deny: [{pkg: github.com/flotilla-kv/flotilla/storage, desc: a folder imports only the folders below it}]
        statemachine:
          files: ["${base-path}/config/**", "${base-path}/internal/**", "${base-path}/wire/**", "${base-path}/storage/**", "!$test"]
          deny: [{pkg: github.com/flotilla-kv/flotilla/statemachine, desc: a folder imports only the folders below it}]
        raftstore:
          files: ["${base-path}/config/**", "${base-path}/internal/**", "${base-path}/wire/**", "${base-path}/storage/**", "${base-path}/statemachine/**", "!$test"]
          deny: [{pkg: github.com/flotilla-kv/flotilla/raftstore, desc: a folder imports only the folders below it}]
        antientropy:
          files: ["${base-path}/config/**", "${base-path}/internal/**", "${base-path}/wire/**", "${base-path}/storage/**", "${base-path}/statemachine/**", "${base-path}/raftstore/**", "!$test"]
          deny: [{pkg: github.com/flotilla-kv/flotilla/antientropy, desc: a folder imports only the folders below it}]
        keyspace:
          files: ["${base-path}/config/**", "${base-path}/internal/**", "${base-path}/wire/**", "${base-path}/storage/**", "${base-path}/statemachine/**", "${base-path}/raftstore/**", "${base-path}/antientropy/**", "!$test"]
          deny: [{pkg: github.com/flotilla-kv/flotilla/keyspace, desc: a folder imports only the folders below it}]
        placement:
          files: ["${base-path}/config/**", "${base-path}/internal/**", "${base-path}/wire/**", "${base-path}/storage/**", "${base-path}/statemachine/**", "${base-path}/raftstore/**", "${base-path}/antientropy/**", "${base-path}/keyspace/**", "!$test"]
          deny: [{pkg: github.com/flotilla-kv/flotilla/placement, desc: a folder imports only the folders below it}]
        health:
          files: ["${base-path}/config/**", "${base-path}/internal/**", "${base-path}/wire/**", "${base-path}/storage/**", "${base-path}/statemachine/**", "${base-path}/raftstore/**", "${base-path}/antientropy/**", "${base-path}/keyspace/**", "${base-path}/placement/**", "!$test"]
          deny: [{pkg: github.com/flotilla-kv/flotilla/health, desc: a folder imports only the folders below it}]
        backup:
          files: ["${base-path}/config/**", "${base-path}/internal/**", "${base-path}/wire/**", "${base-path}/storage/**", "${base-path}/statemachine/**", "${base-path}/raftstore/**", "${base-path}/antientropy/**", "${base-path}/keyspace/**", "${base-path}/placement/**", "${base-path}/health/**", "!$test"]
          deny: [{pkg: github.com/flotilla-kv/flotilla/backup, desc: a folder imports only the folders below it}]
        transport:
          files: ["${base-path}/config/**", "${base-path}/internal/**", "${base-path}/wire/**", "${base-path}/storage/**", "${base-path}/statemachine/**", "${base-path}/raftstore/**", "${base-path}/antientropy/**", "${base-path}/keyspace/**", "${base-path}/placement/**", "${base-path}/health/**", "${base-path}/backup/**", "!$test"]
          deny: [{pkg: github.com/flotilla-kv/flotilla/transport, desc: a folder imports only the folders below it}]
    errorlint:
      errorf: false # %v is how a cause is kept out of errors.Is on purpose
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets:
      - std-error-handling # Close and printing; Sync, Write and Commit are checked

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
