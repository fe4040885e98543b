package turn

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyTheEscapesThatJSONNeedsRemain(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]string{
		`{"\u8336": ["\ud83c\udf75",  1.0, "\u003c\/b\u003e"]}`: `{"茶": ["🍵",  1.0, "</b>"]}`,
		`["\u0022\u005c\u000a\u0001", "\"\\", "\\u00e9"]`:       `["\"\\\n\u0001", "\"\\", "\\u00e9"]`,
		`{"a":"\ud83c\u00e9","a":""}`:                           "{\"a\":\"\ufffdé\",\"a\":\"\"}",
		`{"cut":"\u00e9`:                                        `{"cut":"\u00e9`,
	} {
		assert.Equal(t, want, Unescape(text))
	}
}

func TestPastCallsThatAreShownAsTextAreUnescaped(t *testing.T) {
	t.Parallel()
	c := Conversation{Messages: []Message{{Role: Assistant, Calls: []Call{{Name: "f", Arguments: `{"a": "\u8336"}`}}}}}
	chat, err := (&Model{calls: granite(), habits: habits{hidesCalls: true}}).Chat(t.Context(), c)
	require.NoError(t, err)
	assert.Equal(t, `[{"name": "f", "arguments": {"a": "茶"}}]`, chat.Messages[0].Content) //nolint:testifylint // The spelling is the subject.

	chat, err = (&Model{habits: habits{arguments: textArguments}}).Chat(t.Context(), c)
	require.NoError(t, err)
	assert.JSONEq(t, `{"tool_calls":[{"type":"function","function":{"name":"f","arguments":"{\"a\": \"茶\"}"}}]}`, string(chat.Messages[0].Extra))
}

func FuzzUnescape(f *testing.F) {
	f.Add(`{"\u8336": ["\ud83c\udf75\ud83c", 1, "\\\"\/"]}`)
	f.Fuzz(func(t *testing.T, text string) {
		if json.Unmarshal([]byte(text), new(any)) == nil {
			require.JSONEq(t, text, Unescape(text))
		}
	})
}
