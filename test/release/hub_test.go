//go:build release

package release

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
)

// hubJob returns a job that names its model by its name on the hub.
func hubJob(t *testing.T, m fixture.Model) job {
	m.Dir = fixture.HubName
	return newJob(t, m)
}

func TestAModelCacheOfTheReleaseOpens(t *testing.T) {
	t.Parallel()
	const template = "additional_chat_templates/tool_use.jinja"
	m := fixture.Load(t, "mistral")
	require.NoError(t, os.Mkdir(m.Path(filepath.Dir(template)), 0o755))
	m.WriteFile(t, template, []byte("{{ tools }}"))
	hub, cache := m.Serve(t), t.TempDir()
	runJob := func(tree string, env ...string) {
		j := hubJob(t, m)
		mustRun(t, append(hub.Env(cache), env...), program(tree, "belay"), j.args("--device", "cpu", "--dtype", "float32")...)
		j.check(t, float32Tolerance)
	}
	runJob(*released)
	downloads := hub.WeightDownloads.Load()
	runJob(*today, "HF_HUB_OFFLINE=1")

	// Online, the cache gains the file that the release did not fetch.
	runJob(*today)
	found, err := filepath.Glob(filepath.Join(cache, "models--*", "snapshots", "*", template))
	require.NoError(t, err)
	assert.Len(t, found, 1)
	assert.Equal(t, downloads, hub.WeightDownloads.Load())
}

func TestTheReleasedPluginRefusesAModelBeforeItsWeightsAreFetched(t *testing.T) {
	t.Parallel()
	runJob := func(m fixture.Model) (log string, downloads int32, err error) {
		hub := m.Serve(t)
		args := hubJob(t, m).args("--device", "cpu", "--plugin-dir", filepath.Join(*released, "bin"))
		log, err = run(t, hub.Env(t.TempDir()), program(*today, "belay"), args...)
		return log, hub.WeightDownloads.Load(), err
	}
	configs := fixture.UnsupportedConfigs()
	delete(configs, "as MLX writes it") // The release takes it for ModelSlim's.
	for want, config := range configs {
		m := fixture.Load(t, "llama")
		m.SetConfig(t, config)
		log, downloads, err := runJob(m)
		require.Error(t, err)
		assert.Contains(t, log, want)
		assert.Zero(t, downloads, want)
	}
	log, _, err := runJob(fixture.Load(t, "mistral"))
	require.NoError(t, err, log)
	assert.Contains(t, log, program(*released, "belay-platform-cpu"))
}
