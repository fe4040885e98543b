#!/usr/bin/env bash
# Uses Belay in the three ways that it is installed, each outside the checkout:
# from an archive in dist/, by `go install` in a clone, and from another module.
set -euo pipefail
repo=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset BELAY_PLUGIN_PATH ASCEND_HOME_PATH

mkdir model
cp "$repo"/testdata/models/llama/* model

# generates checks that the programs in a folder answer on both devices.
generates() {
	local args=(generate model --prompt hello --max-tokens 4 --ignore-eos --json)
	"$1/belay" "${args[@]}" --device cpu | grep '"finish_reason":"length"'
	ASCEND_HOME_PATH=$repo/bin/cann-sim "$1/belay" "${args[@]}" --device ascend | grep '"finish_reason":"length"'
}

echo "== archive"
(cd "$repo/dist" && sha256sum --check SHA256SUMS)
mkdir archive
tar -xzf "$repo"/dist/belay-*-linux-"$(go env GOHOSTARCH)".tar.gz -C archive --strip-components=1
generates archive

echo "== go install"
git clone -q "file://$repo" clone
(cd clone && GOBIN=$work/gobin go install ./cmd/...)
generates gobin

echo "== embedded"
mkdir embedded
cp clone/examples/generate/main.go clone/go.sum embedded
cd embedded
go mod init example.com/embedded
go mod edit -require github.com/belay-engine/belay@v0.0.0 -replace github.com/belay-engine/belay=../clone
BELAY_PLUGIN_PATH=$work/gobin go run -mod=mod . ../model | grep 'The capital of France is.'
