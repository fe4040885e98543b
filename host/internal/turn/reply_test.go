package turn

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/budget"
)

func TestTextIsHeldNoLongerThanItMustBe(t *testing.T) {
	t.Parallel()
	s := newScanner(syntaxOf(hermes(), think(), mayThink))
	defer s.stop()
	assert.Equal(t, []Event{{Kind: Reasoning, Text: "a"}}, s.feed("<think>a\n</", false))
	assert.Equal(t, []Event{{Kind: Text, Text: "b"}}, s.feed("think>b <t", false))
	assert.Equal(t, []Event{{Kind: Text, Text: " <td>"}}, s.feed("d>", false))
}

func TestACallWithinThinkingCountsOnlyIfTheModelEndsThere(t *testing.T) {
	t.Parallel()
	read := func(text string, finish host.FinishReason) []Block {
		var answer Answer
		for _, e := range newReply(*syntaxOf(hermes(), think(), mayThink), 1, false).Read(host.Output{Text: text, FinishReason: finish}) {
			e.Call.ID = ""
			answer.Add(e)
		}
		return answer.Blocks
	}
	assert.Equal(t, []Block{thought(tagged), paint()}, read("<think>"+tagged+"</think>\n\n"+tagged, host.FinishStop))
	assert.Equal(t, []Block{thought("Hm."), paint()}, read("<think>Hm.\n"+tagged, host.FinishStop))
	assert.Equal(t, []Block{thought("Hm." + tagged)}, read("<think>Hm."+tagged, host.FinishLength))
}

func TestArgumentsStreamAsTheyAreWritten(t *testing.T) {
	t.Parallel()
	for _, d := range callDialects() {
		s := newScanner(syntaxOf(d, dialect{}, doesNotThink))
		begun, _, _ := strings.Cut(familyOf(d).calls, "red")
		assert.Equal(t, []Event{{Kind: CallStart, Call: Call{Name: "paint"}}, {Kind: CallArguments, Text: `{"c": "re`}}, s.feed(begun+"re", false), key(d))
		s.stop()
	}
}

func TestAReplysEvents(t *testing.T) {
	t.Parallel()
	r := newReply(*syntaxOf(hermes(), think(), thinks), 2, true)
	defer r.Close()
	r.Read(host.Output{Text: "This sample is abandoned <"})
	var kinds []Kind
	var answer Answer
	for _, piece := range []host.Output{
		{Text: "Hm", Tokens: []int32{7}},
		{Text: "</think>So" + tagged + tagged, Tokens: []int32{8, 9}, FinishReason: host.FinishStop},
	} {
		piece.Index, piece.PromptTokens, piece.CachedTokens = 1, []int32{1, 2, 3, 4}, 2
		for _, e := range r.Read(piece) {
			assert.Equal(t, 1, e.Sample)
			kinds = append(kinds, e.Kind)
			answer.Add(e)
		}
	}
	require.Equal(t, []Kind{Start, Reasoning, Tokens, Text, CallStart, CallArguments, CallEnd, Tokens, Finish}, kinds)
	assert.True(t, strings.HasPrefix(answer.Blocks[2].Call.ID, "call_"))
	answer.Blocks[2].Call.ID = ""
	assert.Equal(t, []Block{thought("Hm"), said("So"), paint()}, answer.Blocks)
	assert.Equal(t, Usage{Prompt: 4, Cached: 2, Output: 3}, answer.Usage)
	assert.Equal(t, []int32{7, 8, 9}, answer.Output.Tokens)
	assert.Equal(t, FinishCalls, answer.Output.FinishReason)
}

func TestATypedConversationReachesTheTemplateInOpenAIsForm(t *testing.T) {
	t.Parallel()
	chat, err := new(Model).Chat(t.Context(), Conversation{
		Messages: []Message{{Role: Assistant, Content: []Part{{Text: "a"}, {Text: "b"}}, Reasoning: "<r>", Calls: []Call{{ID: "1", Name: "f"}}}},
		Tools:    []Tool{{Name: "f", Description: "F.", Parameters: `{"z":1,"a":2}`}, {Name: "g", Definition: `{"function":{"name":"g"}}`}},
	})
	require.NoError(t, err)
	assert.Equal(t, []host.Message{{Role: "assistant", Content: "a\nb",
		Extra: json.RawMessage(`{"reasoning_content":"<r>","tool_calls":[{"id":"1","type":"function","function":{"name":"f","arguments":{}}}]}`)}}, chat.Messages)
	assert.Equal(t, `[{"type":"function","function":{"name":"f","description":"F.","parameters":{"z":1,"a":2}}},{"function":{"name":"g"}}]`, string(chat.Tools))
}

func TestEmptyPartsCountAgainstTheBudget(t *testing.T) {
	t.Parallel()
	ctx, account := budget.New(1 << 20).Open(t.Context())
	defer account.Close()
	_, err := new(Model).Chat(ctx, Conversation{Messages: []Message{{Role: User, Content: make([]Part, 100_000)}}})
	assert.ErrorIs(t, err, budget.ErrTooLarge)
}
