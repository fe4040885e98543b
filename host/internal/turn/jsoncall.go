package turn

import (
	"encoding/json"
	"strings"
)

// readJSONCall reads {"name": ..., "arguments": {...}}, where "parameters" may stand
// for "arguments". Only tags tell a call without either from an answer. It writes
// the call once it is whole, and otherwise nothing.
func readJSONCall(s *scanner, tagged bool) bool {
	var object []byte
	var members map[string]json.RawMessage
	var name, arguments string
	if !s.object(func(text string) { object = append(object, text...) }) ||
		json.Unmarshal(object, &members) != nil || json.Unmarshal(members["name"], &name) != nil || name == "" {
		return false
	}
	raw, given := members["arguments"]
	if !given {
		raw, given = members["parameters"]
	}
	switch {
	case !given && !tagged:
		return false
	case !given || string(raw) == "null":
		arguments = "{}"
	case json.Unmarshal(raw, &arguments) != nil: // Some models write the object out in a string.
		arguments = string(raw)
	}
	if !strings.HasPrefix(arguments, "{") || !json.Valid([]byte(arguments)) {
		return false
	}
	s.startCall(name, "")
	s.arguments(arguments)
	s.endCall()
	return true
}
