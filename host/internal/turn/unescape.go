package turn

import (
	"encoding/json/jsontext"
	"strings"
)

// Unescape returns a client's JSON as a model is to read it in a text: with only the
// escapes that JSON needs. Some clients write all but ASCII as \u escapes, and a model
// reads those badly and copies them. White space stays, and so does a text that is not JSON.
func Unescape(text string) string {
	if !strings.Contains(text, `\`) || !jsontext.Value(text).IsValid(jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)) {
		return text
	}
	out := make([]byte, 0, len(text))
	var decoded []byte
	for {
		start := strings.IndexByte(text, '"')
		if start < 0 {
			return string(append(out, text...))
		}
		end := start + 1
		for ; text[end] != '"'; end++ {
			if text[end] == '\\' {
				end++
			}
		}
		// The only error is half of a surrogate pair, which becomes U+FFFD.
		decoded, _ = jsontext.AppendUnquote(decoded[:0], text[start:end+1])
		out, _ = jsontext.AppendQuote(append(out, text[:start]...), decoded)
		text = text[end+1:]
	}
}
