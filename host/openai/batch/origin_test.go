package batch

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// namedModel gives its name in every answer and in its list of models.
type namedModel string

func (m namedModel) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/v1/models" {
		_, _ = fmt.Fprintf(w, `{"data":[{"id":%q},{"id":"alias"}]}`, m)
	} else {
		_, _ = fmt.Fprintf(w, `{"model":%q}`, m)
	}
}

func TestOnlyTheSameModelResumes(t *testing.T) {
	type model struct {
		name     namedModel
		settings map[string]string
	}
	one, two := map[string]string{"weights": "1", "seed": "7"}, map[string]string{"weights": "2", "dtype": "half"}
	for name, c := range map[string]struct {
		first, second model
		want          string
	}{
		"moved":                  {model{"a", one}, model{"b", one}, ""},
		"other settings":         {model{"a", one}, model{"a", two}, "with no dtype (now half), seed 7 (now not set), weights 1 (now 2);"},
		"unrecorded, same name":  {model{"a", nil}, model{"a", one}, ""},
		"unrecorded, other name": {model{"a", nil}, model{"b", one}, `by "a", not by "b"`},
		"unrecorded, an alias":   {model{"alias", nil}, model{"b", one}, ""},
		"none given, same name":  {model{"a", one}, model{"a", nil}, ""},
		"none given, other name": {model{"a", one}, model{"b", nil}, `by "a", not by "b"`},
	} {
		// The output is complete, or it lacks a line.
		for _, total := range []int{1, 2} {
			cfg := files(t, "not JSON\n"+requestLines(1))
			cfg.Resume = true
			_, err := runWith(t.Context(), cfg, c.first.name, Options{Settings: c.first.settings})
			require.NoError(t, err)
			before := read(t, cfg.Output)

			write(t, cfg.Input, "not JSON\n"+requestLines(total))
			counts, err := runWith(t.Context(), cfg, c.second.name, Options{Settings: c.second.settings})
			if c.want == "" {
				require.NoError(t, err, name)
				assert.Equal(t, 1+total, counts.Done, name)
				continue
			}
			require.ErrorIs(t, err, ErrOtherModel, name)
			assert.ErrorContains(t, err, c.want, name)
			assert.Equal(t, before, read(t, cfg.Output), name)
		}
	}
}
