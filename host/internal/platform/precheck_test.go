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

func TestOnlyARefusalThatWeightsCannotCureCounts(t *testing.T) {
	for text, want := range map[string]bool{
		`/m/config.json: hidden_act "gelu" is not supported`:                        true,
		`/m/quant_model_description.json: file does not exist`:                      true,
		`/m/model.safetensors: file does not exist`:                                 false,
		`/m/model.safetensors.index.json: file does not exist`:                      false,
		`/m/1.safetensors: tensor "w" is missing, and it is named in /m/other.json`: false,
		`found config.json: but no weights`:                                         false,
	} {
		assert.Equal(t, want, blamesConfig(errors.New(text), "/m"), text)
	}
}

func TestAnArchitectureIsRefusedOnlyIfThePluginListsOthers(t *testing.T) {
	path := filepath.Join(t.TempDir(), "config.json")
	check := func(config string, listed ...string) error {
		require.NoError(t, os.WriteFile(path, []byte(config), 0o600))
		return checkArchitecture(plugin.Description{Name: "toy", Architectures: listed}, plugin.Config{ModelDir: filepath.Dir(path)})
	}
	assert.EqualError(t, check(`{"architectures": ["C"]}`, "A", "B"), path+`: architecture "C" is not supported; the toy platform has A, B`)
	assert.NoError(t, check(`{"architectures": ["C", "B"]}`, "A", "B"))
	assert.NoError(t, check(`{"architectures": ["C"]}`))
	assert.NoError(t, check(`{"model_type": "c"}`, "A"))
}
