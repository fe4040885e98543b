package tokenizer

import (
	"fmt"
	"strings"
	"unicode"
)

type normalizerSpec struct {
	Type        string            `json:"type"`
	Normalizers []*normalizerSpec `json:"normalizers"`          // Sequence
	Prepend     string            `json:"prepend"`              // Prepend
	Pattern     patternSpec       `json:"pattern"`              // Replace
	Content     string            `json:"content"`              // Replace
	StripLeft   bool              `json:"strip_left"`           // Strip
	StripRight  bool              `json:"strip_right"`          // Strip
	Charsmap    []byte            `json:"precompiled_charsmap"` // Precompiled
	// BertNormalizer: each is true when absent, except that StripAccents then follows Lowercase.
	CleanText          *bool `json:"clean_text"`
	HandleChineseChars *bool `json:"handle_chinese_chars"`
	StripAccents       *bool `json:"strip_accents"`
	Lowercase          *bool `json:"lowercase"`
}

// normalizer is a list of passes over the text. Each reports its changes to the editor.
type normalizer []func(text string, e *editor)

func newNormalizer(spec *normalizerSpec) (normalizer, error) {
	if spec == nil {
		return nil, nil
	}
	switch spec.Type {
	case "Sequence":
		var all normalizer
		for _, inner := range spec.Normalizers {
			passes, err := newNormalizer(inner)
			if err != nil {
				return nil, err
			}
			all = append(all, passes...)
		}
		return all, nil
	case "NFC":
		return normalizer{normalizeNFC}, nil
	case "Prepend":
		return normalizer{prepend(spec.Prepend)}, nil
	case "Replace":
		if spec.Pattern.String != "" {
			return normalizer{replaceAll(spec.Pattern.String, spec.Content)}, nil
		}
		match, err := matchPattern(spec.Pattern.Regex)
		if err != nil {
			return nil, fmt.Errorf("normalizer Replace: %w", err)
		}
		return normalizer{replaceMatches(match, spec.Content)}, nil
	case "Strip":
		return normalizer{strip(spec.StripLeft, spec.StripRight)}, nil
	case "Lowercase":
		return normalizer{lowercase}, nil
	case "BertNormalizer":
		return newBertNormalizer(spec), nil
	case "Precompiled":
		m, err := newCharsmap(spec.Charsmap)
		if err != nil {
			return nil, err
		}
		return normalizer{m.normalize}, nil
	default:
		return nil, unsupported("normalizer", spec.Type)
	}
}

func (n normalizer) apply(s segment) segment {
	for _, pass := range n {
		e := editor{source: s}
		pass(s.text, &e)
		s = e.result()
	}
	return s
}

func prepend(prefix string) func(string, *editor) {
	return func(text string, e *editor) {
		if text != "" {
			e.replace(0, 0, prefix)
		}
	}
}

func replaceAll(old, replacement string) func(string, *editor) {
	return func(text string, e *editor) {
		for from := 0; ; {
			i := strings.Index(text[from:], old)
			if i < 0 {
				return
			}
			from += i + len(old)
			e.replace(from-len(old), from, replacement)
		}
	}
}

func replaceMatches(match matcher, replacement string) func(string, *editor) {
	return func(text string, e *editor) {
		match(text, func(start, end int) bool {
			e.replace(start, end, replacement)
			return true
		})
	}
}

func strip(left, right bool) func(string, *editor) {
	return func(text string, e *editor) {
		start := 0
		if left {
			start = len(text) - len(strings.TrimLeftFunc(text, unicode.IsSpace))
			e.replace(0, start, "")
		}
		if right {
			e.replace(start+len(strings.TrimRightFunc(text[start:], unicode.IsSpace)), len(text), "")
		}
	}
}
