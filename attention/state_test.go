package attention_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/attention"
)

func TestClassifyTakesTheFirstRuleThatHolds(t *testing.T) {
	row := func(computed, scheduled, drafts int) attention.Row {
		return attention.Row{Computed: computed, Scheduled: scheduled, Drafts: drafts}
	}
	type rows = []attention.Row
	for name, c := range map[string]struct {
		rows           rows
		chunked, whole string
	}{
		"fresh prompts":                  {rows{row(0, 5, 0), row(0, 2, 0)}, "PrefillNoCache", "PrefillNoCache"},
		"a one-token prompt":             {rows{row(0, 1, 0)}, "PrefillNoCache", "PrefillNoCache"},
		"a one-token prompt with drafts": {rows{row(0, 3, 2)}, "PrefillNoCache", "PrefillNoCache"},
		"decodes":                        {rows{row(6, 1, 0), row(90, 1, 0)}, "DecodeOnly", "DecodeOnly"},
		"a decode, a one-token prompt":   {rows{row(6, 1, 0), row(0, 1, 0)}, "DecodeOnly", "DecodeOnly"},
		"drafts":                         {rows{row(6, 3, 2), row(9, 3, 2)}, "SpecDecoding", "SpecDecoding"},
		"drafts for some":                {rows{row(6, 1, 0), row(9, 3, 2)}, "SpecDecoding", "SpecDecoding"},
		"a prompt as long as the drafts": {rows{row(6, 3, 2), row(0, 3, 0)}, "ChunkedPrefill", "PrefillCacheHit"},
		"a prefix hit":                   {rows{row(32, 3, 0)}, "ChunkedPrefill", "PrefillCacheHit"},
		"a fresh prompt beside a decode": {rows{row(0, 3, 0), row(6, 1, 0)}, "ChunkedPrefill", "PrefillCacheHit"},
	} {
		assert.Equal(t, c.chunked, attention.Classify(c.rows, true).String(), name)
		assert.Equal(t, c.whole, attention.Classify(c.rows, false).String(), name)
	}
}

func TestStatesHaveTheirNumbersAndNames(t *testing.T) {
	for number, name := range map[int]string{
		0: "PrefillNoCache", 1: "PrefillCacheHit", 2: "DecodeOnly", 3: "ChunkedPrefill", 4: "SpecDecoding",
		5: "State(5)", -1: "State(-1)",
	} {
		assert.Equal(t, name, attention.State(number).String())
	}
}
