#!/usr/bin/env bash
# Writes an archive per target, and SHA256SUMS, into dist/. It runs on Linux and
# needs a C cross-compiler for the other architecture, such as aarch64-linux-gnu-gcc.
set -euo pipefail
cd "$(dirname "$0")/../.."
version=$1

build() {
	go build -trimpath -ldflags "-s -X github.com/belay-engine/belay/internal/buildinfo.version=$version" -o "$stage/" "$@"
}

# The programs contain other modules, whose licences travel with them.
copy_licenses() {
	go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' ./cmd/... | sort -u |
		while read -r module dir; do
			mkdir -p "$stage/licenses/$module"
			find "$dir" -maxdepth 1 -type f -iregex '.*/\(\(un\)?licen[cs]e\|copying\|notice\)[^/]*' \
				-exec install -m 644 {} "$stage/licenses/$module" \;
		done
}

umask 022
rm -rf dist
for target in linux/amd64 linux/arm64 darwin/amd64 darwin/arm64; do
	export GOOS=${target%/*} GOARCH=${target#*/}
	name=belay-$version-$GOOS-$GOARCH
	stage=dist/$name
	CGO_ENABLED=0 build ./cmd/belay ./cmd/belay-platform-cpu
	if [ "$GOOS" = linux ]; then
		case $GOARCH in
		"$(go env GOHOSTARCH)") cc=${CC:-cc} ;;
		arm64) cc=aarch64-linux-gnu-gcc ;;
		amd64) cc=x86_64-linux-gnu-gcc ;;
		esac
		CGO_ENABLED=1 CC=$cc build ./cmd/belay-platform-ascend
	fi
	cp -R LICENSE README.md CHANGELOG.md CONTRIBUTING.md docs "$stage"
	copy_licenses
	tar -C dist --sort=name --owner=0 --group=0 --numeric-owner -czf "$stage.tar.gz" "$name"
	rm -r "$stage"
done
cd dist
sha256sum -- *.tar.gz | tee SHA256SUMS
