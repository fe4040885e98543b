package host_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

func TestALongPrefillIsNotAHang(t *testing.T) {
	t.Parallel()
	cfg := scriptedConfig(t, scripted.Script{TokenTime: time.Millisecond})
	cfg.MaxModelLen, cfg.StepTimeout = 4096, time.Second
	engine := start(t, cfg)
	generate(t, engine, host.Request{Prompt: slices.Repeat(host.Tokens{5}, 2000), Params: host.Params{MaxTokens: 1}})
	assert.Zero(t, engine.Stats().PluginRestarts)
}
