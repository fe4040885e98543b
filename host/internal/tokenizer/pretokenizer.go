package tokenizer

import (
	"cmp"
	"fmt"
	"slices"
	"unicode"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
)

// byteLevelPattern is GPT-2's word pattern, which ByteLevel has built in.
const byteLevelPattern = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`

type preTokenizerSpec struct {
	Type             string              `json:"type"`
	PreTokenizers    []*preTokenizerSpec `json:"pretokenizers"`     // Sequence
	Pattern          patternSpec         `json:"pattern"`           // Split
	Behavior         behavior            `json:"behavior"`          // Split, Punctuation
	Invert           bool                `json:"invert"`            // Split
	Delimiter        string              `json:"delimiter"`         // CharDelimiterSplit
	Length           *int                `json:"length"`            // FixedLength; 5 when absent
	IndividualDigits bool                `json:"individual_digits"` // Digits
	UseRegex         *bool               `json:"use_regex"`         // ByteLevel; true when absent
	Split            *bool               `json:"split"`             // Metaspace; true when absent
	metaspaceSpec
}

// metaspaceSpec is shared by the Metaspace pre-tokenizer and decoder.
type metaspaceSpec struct {
	Replacement    string `json:"replacement"`
	PrependScheme  string `json:"prepend_scheme"`
	AddPrefixSpace *bool  `json:"add_prefix_space"` // also ByteLevel; true when absent
}

// scheme returns "always", "first" or "never". Older files have only add_prefix_space.
func (m metaspaceSpec) scheme() (string, error) {
	if utf8.RuneCountInString(m.Replacement) != 1 {
		return "", unsupported("Metaspace replacement", m.Replacement)
	}
	if !trueByDefault(m.AddPrefixSpace) {
		return "never", nil
	}
	switch scheme := cmp.Or(m.PrependScheme, "always"); scheme {
	case "always", "first", "never":
		return scheme, nil
	default:
		return "", unsupported("Metaspace prepend_scheme", scheme)
	}
}

func trueByDefault(flag *bool) bool {
	return flag == nil || *flag
}

// preTokenizer cuts text into words. No token crosses the border between two words.
type preTokenizer struct {
	splitters []splitter
	byteLevel bool   // the model's symbols are bytes, not characters
	metaspace string // what spaces become, if anything
	removes   bool   // some of a text may be in no word
	counts    bool   // where it cuts depends on the distance from the text's start
}

func newPreTokenizer(spec *preTokenizerSpec) (preTokenizer, error) {
	var p preTokenizer
	err := p.add(spec)
	return p, err
}

func (p *preTokenizer) add(spec *preTokenizerSpec) error {
	if spec == nil {
		return nil
	}
	switch spec.Type {
	case "Sequence":
		for _, inner := range spec.PreTokenizers {
			if err := p.add(inner); err != nil {
				return err
			}
		}
	case "ByteLevel":
		return p.addByteLevel(spec)
	case "Metaspace":
		return p.addMetaspace(spec)
	case "Split":
		return p.addPattern(cmp.Or(spec.Pattern.Regex, regexp2.Escape(spec.Pattern.String)), spec.Behavior, spec.Invert)
	case "Punctuation":
		b := cmp.Or(spec.Behavior, isolated)
		if !b.valid() {
			return unsupported("pre-tokenizer Punctuation with behavior", string(b))
		}
		p.addSplit(matchRunes(punctuation()), b, false)
	case "Digits":
		b := contiguous
		if spec.IndividualDigits {
			b = isolated
		}
		p.addSplit(matchRunes(unicode.IsNumber), b, false)
	case "CharDelimiterSplit":
		if utf8.RuneCountInString(spec.Delimiter) != 1 {
			return unsupported("CharDelimiterSplit delimiter", spec.Delimiter)
		}
		p.addSplit(matchCharacter(spec.Delimiter), removed, false)
	case "FixedLength":
		length := *cmp.Or(spec.Length, new(5))
		if length < 1 {
			return unsupported("FixedLength length", fmt.Sprint(length))
		}
		p.addSplit(matchEvery(length), isolated, false)
		p.counts = true
	case "WhitespaceSplit":
		p.addSplit(matchRunes(unicode.IsSpace), removed, false)
	case "Whitespace":
		p.addSplit(matchRunes(unicode.IsSpace), removed, false)
		p.addSplit(matchRunes(isWordRune), contiguous, false)
	case "BertPreTokenizer":
		p.addSplit(matchRunes(unicode.IsSpace), removed, false)
		p.addSplit(matchRunes(punctuation()), isolated, false)
	case "UnicodeScripts":
		p.addSplit(matchScripts(), removed, true)
	default:
		return unsupported("pre-tokenizer", spec.Type)
	}
	return nil
}

func (p *preTokenizer) addSplit(match matcher, b behavior, invert bool) {
	split := splitAt(match, b, invert)
	if p.byteLevel {
		split = onByteLevel(split)
	}
	p.splitters = append(p.splitters, split)
	p.removes = p.removes || b == removed
}

func (p *preTokenizer) addPattern(pattern string, b behavior, invert bool) error {
	if !b.valid() {
		return unsupported("pre-tokenizer Split with behavior", string(b))
	}
	match, err := matchPattern(pattern)
	if err != nil {
		return fmt.Errorf("pre-tokenizer Split: %w", err)
	}
	p.addSplit(match, b, invert)
	return nil
}

func (p *preTokenizer) addByteLevel(spec *preTokenizerSpec) (err error) {
	if p.byteLevel {
		return unsupported("after ByteLevel, pre-tokenizer", spec.Type)
	}
	if trueByDefault(spec.AddPrefixSpace) {
		p.splitters = append(p.splitters, markSpaces(" ", "always"))
	}
	if trueByDefault(spec.UseRegex) {
		err = p.addPattern(byteLevelPattern, isolated, false)
	}
	p.byteLevel = true
	return err
}

func (p *preTokenizer) addMetaspace(spec *preTokenizerSpec) error {
	if p.byteLevel {
		return unsupported("after ByteLevel, pre-tokenizer", spec.Type)
	}
	scheme, err := spec.scheme()
	if err != nil {
		return err
	}
	p.metaspace = cmp.Or(p.metaspace, spec.Replacement)
	p.splitters = append(p.splitters, markSpaces(spec.Replacement, scheme))
	if trueByDefault(spec.Split) {
		p.splitters = append(p.splitters, splitBefore(spec.Replacement))
	}
	return nil
}

// words passes each word of s to yield, until yield returns false.
func (p *preTokenizer) words(s segment, yield func(string) bool) bool {
	next := func(word string, _ bool) bool { return yield(word) }
	for _, split := range slices.Backward(p.splitters) {
		rest := next
		next = func(part string, first bool) bool { return split(part, first, rest) }
	}
	return s.text == "" || next(s.text, s.first)
}
