#!/usr/bin/env bash
# Fails if the exported Go API has changed incompatibly since a commit.
# Usage: check-api.sh APIDIFF COMMIT
set -euo pipefail
cd "$(dirname "$0")/../.."
apidiff=$1 release=${2:?no release to compare with: this needs the git history}
module=$(go list -m)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/release"
git archive "$release" | tar -x -C "$work/release"
(cd "$work/release" && "$apidiff" -m -w "$work/api" "$module")

changes=$("$apidiff" -m -incompatible "$work/api" "$module" 2>"$work/log") || { cat "$work/log" >&2; exit 1; }
if [ -n "$changes" ]; then
	printf 'Incompatible with the release at %s:\n%s\n' "$release" "$changes" >&2
	exit 1
fi
echo "The Go API is compatible with the release at $release."
