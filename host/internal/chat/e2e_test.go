//go:build e2e

package chat

import (
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/hub"
	"github.com/belay-engine/belay/host/internal/tokenizer"
)

// checksum covers each text's ids, and the text that they decode to.
func checksum(tok *tokenizer.Tokenizer, texts ...string) uint32 {
	var lines []byte
	for _, text := range texts {
		ids := tok.Encode(text, true)
		lines = fmt.Appendln(lines, ids, tok.Decode(ids, false))
	}
	return crc32.ChecksumIEEE(lines)
}

func awkwardTexts(t *testing.T) (texts []string) {
	file, err := os.Open("../tokenizer/testdata/texts.json.gz")
	require.NoError(t, err)
	defer func() { require.NoError(t, file.Close()) }()
	unzipped, err := gzip.NewReader(file)
	require.NoError(t, err)
	require.NoError(t, json.NewDecoder(unzipped).Decode(&texts))
	return texts
}

func TestRealGraniteTextEqualsTransformers(t *testing.T) {
	dir, err := hub.Resolve(t.Context(), "ibm-granite/granite-3.1-1b-a400m-instruct", hub.Options{Part: hub.TokenizerOnly})
	if errors.Is(err, hub.ErrUnavailable) {
		fmt.Fprintf(os.Stderr, "\n*** SKIPPED %s: THE MODEL HUB IS UNAVAILABLE: %v\n\n", t.Name(), err)
		t.SkipNow()
	}
	require.NoError(t, err)
	tok, err := tokenizer.Load(dir)
	require.NoError(t, err)
	template, err := Load(dir, tok.SpecialTokens())
	require.NoError(t, err)
	template.now = func() time.Time { return time.Date(2031, 3, 4, 17, 5, 9, 0, time.UTC) }

	// scripts/fixtures/granite_text.py writes these checksums, and adds inputs with
	// documents and controls. A nil checksum means that transformers raised an exception.
	want := struct {
		fixture
		Chats map[string]*uint32
		Texts uint32
	}{fixture: readFixture(t)}
	require.NoError(t, json.Unmarshal([]byte(readTestdata(t, "granite.json")), &want))
	assert.Equal(t, want.Texts, checksum(tok, awkwardTexts(t)...))
	require.Contains(t, want.Chats, "citations")
	for name, sum := range want.Chats {
		prompt, err := template.Render(t.Context(), want.input(name))
		if sum == nil {
			assert.Error(t, err, name)
		} else if assert.NoError(t, err, name) {
			assert.Equal(t, *sum, checksum(tok, prompt), "%s: %q", name, prompt)
		}
	}
}
