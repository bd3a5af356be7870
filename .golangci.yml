version: "2"

run:
  build-tags: [clients, root]
  allow-parallel-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - makezero
    - nolintlint
    - unconvert
    - wastedassign
  settings:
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
