# Archives, installation, and the checks that a change breaks no release.

PREFIX ?= /usr/local
# The commit of the last release. The checks below need it in the git history.
RELEASE ?= 3acc45fe3f48e9a819e7ed543f72a203591a57f0
RELEASE_TREE = bin/release/$(RELEASE)

BUF = go tool -modfile=tools/go.mod buf
APIDIFF_VERSION = v0.0.0-20261211212107-2c960c75c82f
APIDIFF = bin/tools/apidiff-$(APIDIFF_VERSION)/apidiff

.PHONY: install dist dist-check release-check api-check proto-check deploy-check

install: build ## Install the programs into PREFIX/bin
	install -d '$(DESTDIR)$(PREFIX)/bin'
	install -m 755 bin/belay bin/belay-platform-* '$(DESTDIR)$(PREFIX)/bin'

dist: ## Write release archives and their checksums into dist/
	scripts/release/dist.sh '$(VERSION)'

dist-check: dist sim ## Generate from an archive, from `go install` in a clone, and from another module
	scripts/release/check-dist.sh

release-check: build sim $(RELEASE_TREE)/built ## Run the release's plugins, host, examples and files with today's
	go test -tags release -count=1 ./test/release -today '$(CURDIR)' -released '$(CURDIR)/$(RELEASE_TREE)'

api-check: $(APIDIFF) ## Fail on an incompatible change to an exported Go API since the last release
	scripts/release/check-api.sh '$(CURDIR)/$(APIDIFF)' '$(RELEASE)'

proto-check: ## Lint the protocol, and fail on a breaking change since the last release
	$(BUF) lint
	$(BUF) breaking --against '.git#ref=$(RELEASE)'

deploy-check: $(LINT_VENV)/installed ## Validate the Kubernetes manifest against the API's schemas
	$(LINT_VENV)/bin/kubernetes-validate --strict deploy/kubernetes.yaml

$(APIDIFF):
	GOBIN='$(CURDIR)/$(@D)' go install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)

$(RELEASE_TREE)/built:
	rm -rf $(@D) && mkdir -p $(@D)
	git archive $(RELEASE) | tar -x -C $(@D)
	$(MAKE) -C $(@D) build sim VERSION="$$(cat $(@D)/VERSION)"
	touch $@
