# Archives, installation, and the checks that a change breaks no release.

PREFIX ?= /usr/local
# The last release is the commit that last changed the file VERSION.
RELEASE ?= $(shell git log -1 --format=%H -- VERSION)

BUF = go tool -modfile=tools/go.mod buf
APIDIFF_VERSION = v0.0.0-20261211212107-2c960c75c82f
APIDIFF = bin/tools/apidiff-$(APIDIFF_VERSION)/apidiff

.PHONY: install dist dist-check api-check proto-check deploy-check

install: build ## Install the programs into PREFIX/bin
	install -d '$(DESTDIR)$(PREFIX)/bin'
	install -m 755 bin/belay bin/belay-platform-* '$(DESTDIR)$(PREFIX)/bin'

dist: ## Write release archives and their checksums into dist/
	scripts/dist.sh '$(VERSION)'

dist-check: dist sim ## Generate from an archive, from `go install` in a clone, and from another module
	scripts/check-dist.sh

api-check: $(APIDIFF) ## Fail on an incompatible change to an exported Go API since the last release
	scripts/check-api.sh '$(CURDIR)/$(APIDIFF)' '$(RELEASE)'

proto-check: ## Lint the protocol, and fail on a breaking change since the last release
	$(BUF) lint
	$(BUF) breaking --against '.git#ref=$(RELEASE)'

deploy-check: $(LINT_VENV)/installed ## Validate the Kubernetes manifest against the API's schemas
	$(LINT_VENV)/bin/kubernetes-validate --strict deploy/kubernetes.yaml

$(APIDIFF):
	GOBIN='$(CURDIR)/$(@D)' go install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)
