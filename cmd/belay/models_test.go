package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
)

func TestModelsArePulledListedAndRemoved(t *testing.T) {
	t.Parallel()
	env := fixture.Load(t, "llama").Serve(t).Env(t.TempDir())
	models := func(args ...string) result {
		cmd := belayCommand(t, append([]string{"models"}, args...)...)
		cmd.Env = append(cmd.Env, env...)
		return finish(t, cmd)
	}
	pulled := models("pull", fixture.HubName)
	require.Zero(t, pulled.status, pulled.stderr)
	assert.FileExists(t, strings.TrimSpace(pulled.stdout)+"/model.safetensors")
	assert.Regexp(t, `^NAME +HUB +SIZE +MODIFIED +FILES\nfixture/model +huggingface +[\d.]+ [kKM]B +[\d-]+ +complete\n$`, models("list").stdout)

	removed := models("rm", "no/such", fixture.HubName)
	assert.Equal(t, exitFailure, removed.status)
	assert.Regexp(t, `^Removed fixture/model .*\nbelay: "no/such" is not in the cache`, removed.stderr)
	assert.Equal(t, "[]\n", models("list", "--json").stdout)
}
