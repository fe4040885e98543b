//go:build e2e

package hub

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestResolvesTheRealModel(t *testing.T) {
	dir, err := Resolve(t.Context(), "HuggingFaceTB/SmolLM2-135M-Instruct", Options{Progress: os.Stderr})
	if errors.Is(err, ErrUnavailable) {
		t.Skipf("HUB OUTAGE: %v", err)
	}
	require.NoError(t, err)
	for _, name := range []string{configFile, tokenizerFile, weightsFile, "tokenizer_config.json"} {
		assert.FileExists(t, filepath.Join(dir, name))
	}
}
