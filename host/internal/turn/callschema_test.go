package turn

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/tidwall/gjson"
)

func TestRelocateMovesReferencesAndNothingElse(t *testing.T) {
	t.Parallel()
	for schema, want := range map[string]string{
		``: noParameters,
		`{"$schema":"s","$id":"i","properties":{"z":{"$ref":"#"},"a":{"$ref":"other.json"}}}`: `{"type":"object","properties":{"z":{"$ref":"#/t"},"a":{"$ref":"other.json"}}}`,
		`{"$ref":"#/$defs/A","$defs":{"A":{"anyOf":[{"$ref":"#/$defs/A"}, true]}}}`:           `{"$ref":"#/t/$defs/A","$defs":{"A":{"anyOf":[{"$ref":"#/t/$defs/A"},true]}}}`,
		`{"type":"object","properties":{"const":{"$ref":"#"},"$ref":{"const":{"$ref":"#"}}}}`: `{"type":"object","properties":{"const":{"$ref":"#/t"},"$ref":{"const":{"$ref":"#"}}}}`,
	} {
		assert.Equal(t, want, string(relocate(gjson.Parse(schema), "#/t")))
	}
}
