package configjson

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type config struct {
	Size   int     `json:"size"`
	Window *int    `json:"window"`
	IDs    []int32 `json:"ids"`
	Scale  float64 `json:"scale"`
	Tied   bool    `json:"tied"`
}

func TestAWholeNumberMayBeSpelledAsAFloat(t *testing.T) {
	var got config
	require.NoError(t, Unmarshal([]byte(`{"size": 32768.0, "window": 4.096e3, "ids": [1, 2.0, -1E0], "scale": 0.5, "other": 1.5}`), &got))
	assert.Equal(t, config{Size: 32768, Window: new(4096), IDs: []int32{1, 2, -1}, Scale: 0.5}, got)
}

func TestNullClearsAPointerAndKeepsADefault(t *testing.T) {
	got := config{Size: 7, Window: new(8)}
	require.NoError(t, Unmarshal([]byte(`{"size": null, "window": null}`), &got))
	assert.Equal(t, config{Size: 7}, got)
}

func TestAnErrorNamesTheKeyAndWhatItTakes(t *testing.T) {
	for text, want := range map[string]string{
		`{"size": 20.5}`:    "size must be a whole number, not a JSON number 20.5",
		`{"window": 1e-3}`:  "window must be a whole number, not a JSON number 1e-3",
		`{"size": "20"}`:    "size must be a whole number, not a JSON string",
		`{"size": 1e30}`:    "size is 1e30, which is out of range",
		`{"size": 1e999}`:   "size is 1e999, which is out of range",
		`{"ids": [1, 3e9]}`: "ids/1 is 3e9, which is out of range",
		`{"ids": 1}`:        "ids must be a list, not a JSON number",
		`{"scale": true}`:   "scale must be a number, not a JSON bool",
		`{"tied": 1}`:       "tied must be true or false, not a JSON number",
		`[]`:                "it must be a JSON object, not a JSON array",
		`{"size": 1`:        "not valid JSON at line 1, column 10: unexpected end of JSON input",
		"{\r\n  \"é\": x}":  "not valid JSON at line 2, column 8: invalid character 'x' looking for beginning of value",
		`{"sise": 1}`:       `json: unknown field "sise"`,
	} {
		assert.EqualError(t, UnmarshalKnown([]byte(text), new(config)), want, text)
	}
}
