//go:build release

package release

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
)

func TestABatchOutputOfTheReleaseResumes(t *testing.T) {
	t.Parallel()
	j := newJob(t, fixture.Load(t, "llama"))
	args := j.args("--device", "cpu", "--dtype", "float32", "--resume")
	mustRun(t, nil, program(*released, "belay"), args...)
	whole, err := os.ReadFile(j.output)
	require.NoError(t, err)
	firstLine := whole[:bytes.IndexByte(whole, '\n')+1]
	require.NoError(t, os.Truncate(j.output, int64(len(firstLine))+20)) // The second line is torn.

	// The release's lines show their model by its name alone.
	refusal, err := exec.CommandContext(t.Context(), program(*today, "belay"), append(args, "--served-model-name", "other")...).CombinedOutput()
	require.Error(t, err)
	assert.Contains(t, string(refusal), `not by "other"`)

	mustRun(t, nil, program(*today, "belay"), args...)
	resumed, err := os.ReadFile(j.output)
	require.NoError(t, err)
	assert.True(t, bytes.HasPrefix(resumed, firstLine), "the released line was rewritten")
	j.check(t, float32Tolerance)
}

func TestAConfigFileOfTheReleaseMeansTheSame(t *testing.T) {
	t.Parallel()
	config := filepath.Join(t.TempDir(), "config.yaml")
	require.NoError(t, os.WriteFile(config, []byte(`
device: cpu
dtype: float32
max_model_len: 1k
enable-prefix-caching: false
block-size: 32
num-gpu-blocks-override: 64
speculative-config: {method: ngram, num_speculative_tokens: 2}
`), 0o644))
	for _, tree := range []string{*released, *today} {
		j := newJob(t, fixture.Load(t, "llama"))
		log := mustRun(t, nil, program(tree, "belay"), j.args("--config", config)...)
		assert.Regexp(t, `dtype=float32.* max_model_len=1000 kv_tokens=2048`, log)
		j.check(t, float32Tolerance)
	}
}
