package platform

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
)

func checkpoint(t *testing.T, config string) string {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(config), 0o600))
	return dir
}

func TestARefusedArchitectureNamesThePlatformOnce(t *testing.T) {
	toy, dir := plugin.Description{Name: "toy", Architectures: []string{"A"}}, checkpoint(t, `{"architectures": ["B"]}`)
	for _, c := range []struct{ overrides, refusal, want string }{
		{"", "B is unknown", "the toy platform cannot run this model: B is unknown"},
		{"", "the toy platform lacks an operator for B", "the toy platform lacks an operator for B"},
		{`{"architectures": ["A"]}`, "a tensor is missing", "a tensor is missing"},
	} {
		assert.EqualError(t, namePlatform(errors.New(c.refusal), toy, plugin.Config{ModelDir: dir, HFOverrides: c.overrides}), c.want)
	}
}

func TestExpertParallelismNeedsItsCapabilityOnlyWhereItChangesSomething(t *testing.T) {
	old := plugin.Description{Name: "old", Capabilities: []plugin.Capability{plugin.TensorParallel}}
	for _, c := range []struct {
		config, overrides string
		devices           int
		refused           bool
	}{
		{`{"num_experts": 8}`, "", 0, false},
		{`{"num_experts": 8}`, "", 1, false},
		{`{"num_experts": 8}`, "", 2, true},
		{`{"text_config": {"moe_num_experts": 8}}`, "", 2, true},
		{`{"hidden_size": 8, "num_experts": 0, "n_routed_experts": null}`, "", 2, false},
		{`{"num_local_experts": 8}`, `{"num_experts": 0}`, 2, false},
	} {
		cfg := plugin.Config{ModelDir: checkpoint(t, c.config), HFOverrides: c.overrides, TensorParallelSize: c.devices, ExpertParallel: true}
		cfg = withoutIdleExpertParallel(cfg)
		cfg.HFOverrides = ""
		if err := checkOffered(old, cfg); c.refused {
			assert.ErrorContains(t, err, "--enable-expert-parallel needs the capability expert_parallel, which the old platform lacks", c.config)
		} else {
			assert.NoError(t, err, c.config)
		}
	}
}
