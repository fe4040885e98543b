CLIENTS_VENV = bin/tools/clients-venv
CLIENTS_NODE = scripts/clients/vercel/node_modules
SOAK ?= 10m

.PHONY: clients soak stress

clients: host $(CLIENTS_VENV)/installed $(CLIENTS_NODE) ## Drive real models with the SDKs and vLLM's benchmark and router; needs promtool and Node.js 22
	$(CLIENTS_VENV)/bin/pytest scripts/clients -v -raP --show-capture=stdout -p no:cacheprovider --belay bin/belay --model '$(MODEL)' $(PYTEST_FLAGS)

soak: ## Hold a tiny model's server under 256 clients and plugin kills, for SOAK=10m
	go test -count=1 -timeout 0 -v ./test/soak -soak $(SOAK)

stress: host ## Send the heaviest legal requests, 100 at once, beside ordinary streams; needs a quiet machine
	go test -tags stress -count=1 -timeout 30m -v ./test/stress -belay '$(CURDIR)/bin/belay' $(STRESS_FLAGS)

$(CLIENTS_VENV)/installed: scripts/clients/requirements.txt
	$(PYTHON) -m venv $(CLIENTS_VENV)
	$(CLIENTS_VENV)/bin/pip install -q -r $<
	touch $@

$(CLIENTS_NODE): scripts/clients/vercel/package-lock.json
	cd $(@D) && npm ci --engine-strict --ignore-scripts --no-audit --no-fund --no-update-notifier
