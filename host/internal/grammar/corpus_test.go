package grammar

import (
	"bytes"
	"encoding/json"
	"flag"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/schematest"
)

var (
	corpus     = flag.String("schemabench", "", "the data directory of JSONSchemaBench")
	corpusSeed = flag.Uint64("schemabench-seed", 1, "the seed of its sample")
	corpusSize = flag.Int("schemabench-size", 1000, "the schemas in its sample")
	corpusWalk = flag.Int("schemabench-walks", 5, "the walks through each of its schemas")
)

// TestJSONSchemaBench gives the figure in docs/structured-output.md.
func TestJSONSchemaBench(t *testing.T) {
	if *corpus == "" {
		t.Skip("needs -schemabench")
	}
	files, err := filepath.Glob(filepath.Join(*corpus, "*", "*.json"))
	require.NoError(t, err)
	sample := *corpusSize
	require.GreaterOrEqual(t, len(files), sample)
	rng := rand.New(rand.NewPCG(*corpusSeed, 0))
	rng.Shuffle(len(files), func(i, j int) { files[i], files[j] = files[j], files[i] })
	c := NewCompiler(testTokens(), 64<<20)
	var taken, unjudged, outputs, unfinished int
	for _, file := range files[:sample] {
		data, err := os.ReadFile(file)
		require.NoError(t, err)
		var schema bytes.Buffer // Clients send schemas without indentation.
		require.NoError(t, json.Compact(&schema, data))
		g, err := c.Compile(Spec{JSONSchema: schema.Bytes()})
		if err != nil {
			t.Logf("%s is refused: %v", file, err)
			continue
		}
		taken++
		if *corpusWalk == 0 {
			continue
		}
		validate, err := schematest.Validator(schema.Bytes())
		if err != nil {
			t.Logf("%s is taken, but the validator refuses it: %.200q", file, err)
			unjudged++
			continue
		}
		for range *corpusWalk {
			if text, finished := walk(t, g, rng, 5000, false); finished {
				assert.NoError(t, validate(text), "%s gave %.2000s", file, text)
				outputs++
			} else {
				unfinished++
			}
		}
	}
	t.Logf("%d of %d schemas are taken, of which the validator refuses %d; %d outputs were validated, and %d walks did not finish",
		taken, sample, unjudged, outputs, unfinished)
}
