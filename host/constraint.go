package host

import "encoding/json"

// Constraint restricts a sample's text to what a grammar allows. Exactly one of
// JSONSchema, Regex and Choices is set. A sample that ends with [FinishStop],
// other than by [Params.Stop] or [Params.StopTokens], is a whole match.
type Constraint struct {
	// JSONSchema is a schema that the text is an instance of.
	JSONSchema json.RawMessage
	// Regex matches the whole text.
	Regex string
	// Choices lists the possible texts.
	Choices []string
	// After is a marker, such as "</think>", up to which the text is free.
	After string
}
