package turn

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
)

// argumentForm says in which form a chat template takes the arguments of past calls.
type argumentForm int

const (
	objectArguments argumentForm = iota
	// eitherArguments means that it also prints a string as it is.
	eitherArguments
	textArguments
)

// encode returns a past call's arguments for the template. A client sends back what the
// model wrote, even if that was cut short. A template that needs an object then gets
// one that holds the text.
func (f argumentForm) encode(arguments string) (json.RawMessage, error) {
	switch arguments = cmp.Or(arguments, "{}"); {
	case f != textArguments && isObject(arguments):
		return json.RawMessage(arguments), nil
	case f == objectArguments:
		return marshal("messages", map[string]string{"malformed_arguments": arguments})
	}
	return marshal("messages", Unescape(arguments))
}

// renumberCalls gives each call the id that a model expects, and each result its call's.
// An id depends only on what precedes it, so a longer conversation keeps its prefix.
func renumberCalls(messages []Message, callID func(name string, n int) string) []Message {
	messages = slices.Clone(messages)
	unanswered, n := map[string][]string{}, 0
	for i := range messages {
		m := &messages[i]
		if m.Calls = slices.Clone(m.Calls); len(m.Calls) > 0 {
			unanswered = map[string][]string{}
		}
		for j, call := range m.Calls {
			m.Calls[j].ID, n = callID(call.Name, n), n+1
			unanswered[call.ID] = append(unanswered[call.ID], m.Calls[j].ID)
		}
		if ids := unanswered[m.CallID]; m.Role == ToolResult && len(ids) > 0 {
			unanswered[m.CallID], m.CallID = ids[1:], ids[0]
		} else if m.Role == ToolResult {
			m.CallID, n = callID(m.Name, n), n+1
		}
	}
	return messages
}

// callsAsContent moves each message's calls to the end of its text. A model that cannot
// see its calls makes them again, and cannot tell which result answers which.
func callsAsContent(messages []Message, spell func([]Call) string) []Message {
	messages = slices.Clone(messages)
	for i, m := range messages {
		if len(m.Calls) > 0 {
			content := slices.DeleteFunc(slices.Clone(m.Content), IsEmpty)
			messages[i].Content, messages[i].Calls = append(content, Part{Text: spell(m.Calls)}), nil
		}
	}
	return messages
}

// spellJSONList leaves out the opening tag, which in a message would not be the special token.
func spellJSONList(calls []Call) string {
	items := make([]string, len(calls))
	for i, call := range calls {
		items[i] = `{"name": "` + escape(call.Name) + `", "arguments": ` + Unescape(cmp.Or(call.Arguments, "{}")) + "}"
	}
	return "[" + strings.Join(items, ", ") + "]"
}

// nineCharacters returns an id of the form that Mistral's templates insist on.
func nineCharacters(_ string, n int) string {
	sum := sha256.Sum256(fmt.Append(nil, n))
	return hex.EncodeToString(sum[:])[:9]
}
