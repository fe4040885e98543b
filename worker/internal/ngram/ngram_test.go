package ngram

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheDraftFollowsTheLongestLatestMatch(t *testing.T) {
	for name, c := range map[string]struct{ tokens, want []int32 }{
		"too short":        {[]int32{1, 2}, nil},
		"no match":         {[]int32{1, 2, 3, 4, 2}, nil},
		"one match":        {[]int32{1, 2, 3, 4, 5, 9, 1, 2}, []int32{3, 4, 5}},
		"latest of equals": {[]int32{1, 2, 3, 1, 2, 4, 5, 6, 1, 2}, []int32{4, 5, 6}},
		"longest":          {[]int32{7, 1, 2, 3, 8, 1, 2, 4, 7, 1, 2}, []int32{3, 8, 1}},
		"beyond the most":  {[]int32{6, 7, 1, 2, 3, 7, 1, 2, 4, 6, 7, 1, 2}, []int32{4, 6, 7}},
		"repetition":       {[]int32{5, 6, 5, 6}, []int32{5, 6, 5}},
	} {
		assert.Equal(t, c.want, New(2, 3).Propose(c.tokens, 3, 0), name)
	}
}

func TestASequenceMayBeCutShort(t *testing.T) {
	d := New(2, 3)
	d.Propose([]int32{1, 2, 3, 4, 5, 6, 7, 8}, 2, 0)
	assert.Equal(t, []int32{3, 1}, d.Propose([]int32{1, 2, 3, 1, 2}, 2, 0))
}

func TestDraftsStopWhereTheyFailAndResumeWhereTheyHold(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	passage := make([]int32, 50)
	for i := range passage {
		passage[i] = int32(100 + i)
	}
	d, tokens := New(2, 8), slices.Clone(passage)

	// Among 16 tokens most pairs soon recur, and a guess is right once in 16.
	drafted := 0
	for range 2000 {
		tokens = append(tokens, rng.Int32N(16))
		drafted += len(d.Propose(tokens, 4, 0.3))
	}
	assert.Less(t, drafted, 200, "of some 7,000 guessed")

	var draft []int32
	for _, token := range passage[:12] {
		tokens = append(tokens, token)
		draft = d.Propose(tokens, 4, 0.3)
	}
	assert.Equal(t, passage[12:16], draft)
}
