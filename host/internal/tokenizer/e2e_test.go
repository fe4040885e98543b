//go:build e2e

package tokenizer

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/hub"
)

func realModelDir(t testing.TB) string {
	dir, err := hub.Resolve(t.Context(), "HuggingFaceTB/SmolLM2-135M-Instruct", hub.Options{Progress: os.Stderr})
	if errors.Is(err, hub.ErrUnavailable) {
		fmt.Fprintf(os.Stderr, "\n*** SKIPPED %s: THE MODEL HUB IS UNAVAILABLE: %v\n\n", t.Name(), err)
		t.SkipNow()
	}
	require.NoError(t, err)
	return dir
}

func TestRealSmolLM2EqualsHuggingFace(t *testing.T) {
	tok, err := Load(realModelDir(t))
	require.NoError(t, err)
	checkAgainstOracle(t, tok, "smollm2_real")
	eos, ok := tok.EOS()
	assert.True(t, ok)
	assert.EqualValues(t, 2, eos)
}

func BenchmarkLoadRealSmolLM2(b *testing.B) {
	dir := realModelDir(b)
	for b.Loop() {
		_, err := Load(dir)
		require.NoError(b, err)
	}
}
