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

const smolLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

func realModelDir(t testing.TB, model string) string {
	dir, err := hub.Resolve(t.Context(), model, hub.Options{Part: hub.TokenizerOnly, Progress: os.Stderr})
	if errors.Is(err, hub.ErrUnavailable) {
		fmt.Fprintf(os.Stderr, "\n*** SKIPPED %s: THE MODEL HUB IS UNAVAILABLE: %v\n\n", t.Name(), err)
		t.SkipNow()
	}
	require.NoError(t, err)
	return dir
}

func TestRealSmolLM2EqualsHuggingFace(t *testing.T) {
	tok, err := Load(realModelDir(t, smolLM2))
	require.NoError(t, err)
	checkAgainstOracle(t, tok, "smollm2_real")
	eos, ok := tok.EOS()
	assert.True(t, ok)
	assert.EqualValues(t, 2, eos)
}

func TestRealEncodersEqualAutoTokenizer(t *testing.T) {
	for _, v := range readVariants(t, "encoders_real") {
		t.Run(v.Name, func(t *testing.T) {
			tok, err := Load(realModelDir(t, v.Name))
			require.NoError(t, err)
			checkEncoder(t, tok, v.Checksums)
		})
	}
}

func BenchmarkLoadReal(b *testing.B) {
	for _, model := range []string{smolLM2, "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"} {
		b.Run(model, func(b *testing.B) {
			dir := realModelDir(b, model)
			for b.Loop() {
				_, err := Load(dir)
				require.NoError(b, err)
			}
		})
	}
}
