package vllmargs

import (
	"encoding/json"
	"errors"
	"strings"
)

// setKey returns a JSON object with the member at keys set to value. A last key
// that ends in + appends value's comma-separated items to a list instead.
func setKey(object string, keys []string, value string) (string, error) {
	var members map[string]json.RawMessage
	if object != "" && json.Unmarshal([]byte(object), &members) != nil {
		return "", errors.New("has a dotted key within something that is not a JSON object")
	}
	if members == nil {
		members = map[string]json.RawMessage{}
	}
	key, appends := strings.CutSuffix(keys[0], "+")
	switch {
	case len(keys) > 1:
		inner, err := setKey(string(members[key]), keys[1:], value)
		if err != nil {
			return "", err
		}
		members[key] = json.RawMessage(inner)
	case appends:
		var list []json.RawMessage
		if members[key] != nil && json.Unmarshal(members[key], &list) != nil {
			return "", errors.New("adds with + to something that is not a list")
		}
		for item := range strings.SplitSeq(value, ",") {
			list = append(list, literal(item))
		}
		members[key], _ = json.Marshal(list) // Every item is valid JSON.
	default:
		members[key] = literal(value)
	}
	text, err := json.Marshal(members)
	return string(text), err
}

// literal reads text as JSON or one of Python's constants, or else as a string.
func literal(text string) json.RawMessage {
	switch text {
	case "True", "False":
		text = strings.ToLower(text)
	case "None":
		text = "null"
	}
	if json.Valid([]byte(text)) {
		return json.RawMessage(text)
	}
	quoted, _ := json.Marshal(text) // A string cannot fail.
	return quoted
}
