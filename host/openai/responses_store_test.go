package openai

import (
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestTheStoreCountsOnceWhatItsResponsesReach(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		s, links := newResponseStore(64<<10), []*link{nil}
		for i := range 60 {
			// The previous response may have been deleted or forgotten since the request found it.
			previous := links[len(links)-1-rapid.IntRange(0, len(links)-1).Draw(t, "back")]
			l := newLink(previous, []string{strings.Repeat("a", 900-rapid.IntRange(0, 900).Draw(t, "shorter"))})
			if id := strconv.Itoa(i); s.add(&storedResponse{response: &response{ID: id}, bytes: 100, conversation: l}) {
				require.NotNil(t, s.get(id))
				links = append(links, l)
			}
			s.remove(strconv.Itoa(i - rapid.IntRange(0, 200).Draw(t, "deleted")))

			want, seen := 100*len(s.byID), map[*link]bool{}
			for _, element := range s.byID {
				for l := element.Value.(*storedResponse).conversation; l != nil && !seen[l]; l = l.previous {
					want, seen[l] = want+linkBytes+storedItemBytes+len(l.items[0]), true
				}
			}
			require.Equal(t, want, s.bytes)
			require.LessOrEqual(t, want, 8<<10)
		}
	})
}
