//go:build e2e

package tokenizer

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func realModelDir(t testing.TB) string {
	dir := os.Getenv("BELAY_E2E_MODEL_DIR")
	if dir == "" {
		const reason = "set BELAY_E2E_MODEL_DIR to a folder with HuggingFaceTB/SmolLM2-135M-Instruct"
		fmt.Fprintf(os.Stderr, "SKIPPED %s: %s\n", t.Name(), reason)
		t.Skip(reason)
	}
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
