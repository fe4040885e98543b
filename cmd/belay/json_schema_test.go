package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
)

func TestGenerateKeepsToAJSONSchemaOrFails(t *testing.T) {
	t.Parallel()
	m := fixture.Load(t, "llama")
	generate := func(schema string, args ...string) result {
		m.WriteFile(t, "schema.json", []byte(schema))
		return belay(t, append([]string{"generate", m.Dir, "--json-schema", m.Path("schema.json"), "--prompt", "a", "--seed", "1", "--max-model-len", "512"}, args...)...)
	}
	const schema = `{"type": "object", "properties": {"tea": {"const": "茶"}}, "required": ["tea"]}`
	for _, file := range []string{"\uFEFF" + schema + "\r\n", `{"name": "order", "strict": true, "schema": ` + schema + `}`} {
		r := generate(file)
		require.Zero(t, r.status, r.stderr)
		assert.JSONEq(t, `{"tea":"茶"}`, r.stdout)
	}

	r := generate(schema, "--max-tokens", "2")
	assert.Equal(t, exitFailure, r.status)
	assert.Contains(t, r.stderr, "belay: prompt 1: the JSON is cut off after 2 tokens; raise --max-tokens")

	r = generate("{\n\"type\": \"object\",\n}")
	assert.Equal(t, exitFailure, r.status)
	assert.Regexp(t, `^belay: --json-schema: .*schema.json:3: not JSON: .*\n$`, r.stderr)
}
