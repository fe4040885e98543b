//go:build release

package release

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
)

// releasedRevisions is the number of host API revisions that the release speaks.
const releasedRevisions = 3

func TestEachHostRunsTheOthersPlugins(t *testing.T) {
	for _, side := range []struct{ name, host, plugins string }{
		{"today's host", *today, *released},
		{"released host", *released, *today},
	} {
		for _, platform := range []struct {
			device, dtype string
			tolerance     float64
		}{{"cpu", "float32", float32Tolerance}, {"ascend", "float16", float16Tolerance}} {
			for revision := 1; revision <= releasedRevisions; revision++ {
				t.Run(fmt.Sprintf("%s/%s/revision %d", side.name, platform.device, revision), func(t *testing.T) {
					t.Parallel()
					j := newJob(t, fixture.Load(t, "llama"))
					env := []string{"ASCEND_HOME_PATH=" + program(side.plugins, "cann-sim"), "BELAY_SIM_MEMORY=1073741824"}
					log := mustRun(t, env, program(side.host, "belay"), j.args("--plugin-dir", filepath.Join(side.plugins, "bin"),
						"--device", platform.device, "--dtype", platform.dtype, "--plugin-revision", strconv.Itoa(revision))...)
					assert.Contains(t, log, program(side.plugins, "belay-platform-"+platform.device))
					j.check(t, platform.tolerance)
				})
			}
		}
	}
}

// The released host has no cache groups.
func TestTheReleasedHostRunsNewKindsOfAttentionOrIsRefusedByName(t *testing.T) {
	for name, want := range map[string]struct{ log, refusal string }{
		"mistral-window": {log: "the model has a sliding window of that size"},
		"deepseek-v3":    {},
		"qwen3-next":     {refusal: "Qwen3NextForCausalLM has layers that need a cache of their own kind"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			model := fixture.Load(t, name)
			model.Prompts = slices.DeleteFunc(model.Prompts, func(p fixture.Prompt) bool {
				return model.Window > 0 && len(p.Tokens)+len(p.Greedy) > model.Window
			})
			require.NotEmpty(t, model.Prompts)
			j := newJob(t, model)
			log, err := run(t, nil, program(*released, "belay"), j.args("--plugin-dir", filepath.Join(*today, "bin"), "--device", "cpu", "--dtype", "float32")...)
			assert.Contains(t, log, want.log+want.refusal)
			if want.refusal != "" {
				assert.Error(t, err)
				return
			}
			require.NoError(t, err, log)
			j.check(t, float32Tolerance)
		})
	}
}

func TestTheReleasedCPUPluginPassesTodaysConformanceSuite(t *testing.T) {
	t.Parallel()
	report := mustRun(t, nil, program(*today, "belay"), "conformance", "--json", "--device", "cpu", "--plugin-dir", filepath.Join(*released, "bin"))
	assert.Regexp(t, `"passed":\s*[1-9]\d*,\s*"failed":\s*0`, report)
}
