package tokenizer

import "strings"

type normalizerSpec struct {
	Type        string            `json:"type"`
	Normalizers []*normalizerSpec `json:"normalizers"` // Sequence
	Prepend     string            `json:"prepend"`     // Prepend
	Pattern     patternSpec       `json:"pattern"`     // Replace
	Content     string            `json:"content"`     // Replace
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
		if spec.Pattern.String == "" {
			return nil, unsupported("normalizer Replace with the regex", spec.Pattern.Regex)
		}
		return normalizer{replaceAll(spec.Pattern.String, spec.Content)}, nil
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
