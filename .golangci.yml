version: "2"

run:
  build-tags: [browser, e2e, release, stress]

linters:
  default: none
  enable: [errcheck, govet, ineffassign, revive, staticcheck, unused]

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
