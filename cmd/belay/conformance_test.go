package main

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin/conformance"
)

func TestConformancePrintsOneJSONObject(t *testing.T) {
	t.Parallel()
	r := belay(t, "conformance", "--device", "cpu", "--json", "--plugin-revision", "2", "--run", "clean_shutdown|truncated")
	require.Zero(t, r.status, r.stderr)
	var report conformance.Report
	require.NoError(t, json.Unmarshal([]byte(r.stdout), &report))
	assert.Equal(t, []int{1, 0, 1}, []int{report.Passed, report.Failed, report.Skipped})
	assert.Contains(t, r.stdout, `{"name":"lifecycle/clean_shutdown","revision":2,"status":"passed","detail":"`)
}

func TestConformanceExitsNonZeroUnlessAllPass(t *testing.T) {
	t.Parallel()
	// This plugin is sound when it is listed and surveyed, and not when a check starts it.
	dir := brokenPlugins(t, map[string]string{
		"ascend": "echo no driver >&2; exit 3",
		"flaky":  `echo >> "$0.starts"; [ $(wc -l < "$0.starts") -le 2 ] && exec "$BELAY" ` + cpuPluginArg + "; exit 4",
	})
	cmd := belayCommand(t, "conformance", "--plugin-dir", dir, "--device", "flaky", "--plugin-revision", "3", "--run", "model/decode")
	cmd.Env = append(cmd.Env, "BELAY="+cmd.Path)
	r := finish(t, cmd)
	assert.Equal(t, exitFailure, r.status)
	assert.Regexp(t, `^failed +revision 3 +model/decode: .* status 4\n0 passed, 1 failed, 0 skipped\n$`, r.stdout)
	assert.Contains(t, r.stderr, "belay: flaky does not conform: 1 of 1 checks failed")

	for device, want := range map[string]string{
		"npu":    "belay-platform-ascend exited at once with status 3: no driver",
		"absent": "no belay-platform-absent was found",
	} {
		r := belay(t, "conformance", "--plugin-dir", dir, "--device", device)
		assert.Equal(t, exitFailure, r.status)
		assert.Contains(t, r.stderr, want)
	}
}
