package turn

import (
	"encoding/json"
	"strings"

	"github.com/tidwall/gjson"
)

// readArguments starts a call, and streams the object that comes next as its arguments.
func readArguments(s *scanner, name string) {
	s.startCall(name)
	if s.peek("{") != "" && s.literal(s.arguments) {
		s.endCall()
	}
}

// readArgumentsUntil is readArguments for a name that may be none, and also consumes
// the tags that follow. It reports false if it has written nothing.
func readArgumentsUntil(s *scanner, name string, tags ...string) bool {
	if s.skip(space); name == "" || s.peek("{") == "" {
		return false
	}
	readArguments(s, name)
	for _, tag := range tags {
		s.skip(space)
		s.closes(tag)
	}
	return true
}

// readJSONCall reads {"name": ..., "arguments": {...}}, where "parameters" may stand
// for "arguments". Without tags, only an offered tool's name, with arguments, tells a
// call from an answer. It reports false if it has written nothing.
func readJSONCall(s *scanner, tagged bool) bool {
	if s.accept("{") == "" {
		return false
	}
	var name, arguments string
	for s.skip(space); s.accept("}") == ""; s.skip(space + ",") {
		key, ok := readKey(s)
		isArguments := key == "arguments" || key == "parameters"
		if ok && isArguments && name != "" && s.peek("{") != "" {
			readArguments(s, name)
			s.orText(func() bool { return skipMembers(s) || !s.has(1) })
			return true
		}
		if !ok || !tagged && !isArguments && key != "name" && key != "type" && key != "id" {
			return false
		}
		value, ok := readValue(s)
		switch {
		case !ok, key == "name" && !tagged && !s.offers(value.Str):
			return false
		case key == "name":
			name = value.Str
		case isArguments && value.Type == gjson.Null:
			arguments = "{}"
		case isArguments:
			arguments = value.String() // Some models write the object out in a string.
		}
	}
	if arguments == "" && tagged {
		arguments = "{}"
	}
	if name == "" || !isObject(arguments) {
		return false
	}
	s.startCall(name)
	s.arguments(arguments)
	s.endCall()
	return true
}

// readJSONCalls reads calls that stand in a list, or that commas or semicolons
// separate. It reports false if it has written nothing.
func readJSONCalls(s *scanner, tagged bool) bool {
	s.skip(space)
	s.accept("[")
	if s.skip(space); !readJSONCall(s, tagged) {
		return false
	}
	for s.try(func() bool { s.skip(space + ",;"); return s.peek("{", "]") != "" || !s.has(1) }) {
		if s.accept("]") != "" || !s.orText(func() bool { return readJSONCall(s, tagged) }) {
			break
		}
	}
	return true
}

// readKey reads an object's key, up to its value.
func readKey(s *scanner) (string, bool) {
	if s.peek(`"`, "'") == "" {
		return "", false
	}
	key, ok := readValue(s)
	if s.skip(space); !ok || s.accept(":") == "" {
		return "", false
	}
	s.skip(space)
	return key.Str, true
}

func readValue(s *scanner) (gjson.Result, bool) {
	var value []byte
	if !s.literal(func(text string) { value = append(value, text...) }) || !json.Valid(value) {
		return gjson.Result{}, false
	}
	return gjson.ParseBytes(value), true
}

// skipMembers consumes the rest of an object.
func skipMembers(s *scanner) bool {
	for s.skip(space + ","); s.accept("}") == ""; s.skip(space + ",") {
		if _, ok := readKey(s); !ok || !s.literal(func(string) {}) {
			return false
		}
	}
	return true
}

func isObject(text string) bool {
	return strings.HasPrefix(strings.TrimLeft(text, space), "{") && json.Valid([]byte(text))
}
