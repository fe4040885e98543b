package turn

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestResultsFollowTheirCallsNewIDs(t *testing.T) {
	t.Parallel()
	history := func(ids ...string) []Message {
		return []Message{
			{Role: Assistant, Calls: []Call{{ID: ids[0], Name: "f"}, {ID: ids[1], Name: "g"}}},
			{Role: ToolResult, CallID: ids[1]}, {Role: ToolResult, CallID: ids[0]},
			{Role: Assistant, Calls: []Call{{ID: ids[2], Name: "f"}}}, {Role: ToolResult, CallID: ids[2]},
		}
	}
	assert.Equal(t, history("functions.f:0", "functions.g:1", "functions.f:2"), renumberCalls(history("a", "b", "a"), kimiK2().callID))
}

func TestHarmonyGetsOneCallAMessage(t *testing.T) {
	t.Parallel()
	f, g := Call{ID: "1", Name: "f"}, Call{ID: "2", Name: "g"}
	ofF, ofG := Message{Role: ToolResult, CallID: "1"}, Message{Role: ToolResult, CallID: "2"}
	assert.Equal(t, Conversation{
		Messages: []Message{{Role: Assistant, Reasoning: "Hm.\nSo.", Calls: []Call{f}}, ofF, {Role: Assistant, Calls: []Call{g}}, ofG},
		Tools:    []Tool{{Name: "f", Description: "f"}},
	}, adaptToHarmony(Conversation{
		Messages: []Message{{Role: Assistant, Reasoning: "Hm.", Content: []Part{{Text: "So."}}, Calls: []Call{f, g}}, ofG, ofF},
		Tools:    []Tool{{Name: "f", Definition: "{}"}},
	}))
}
