package tokenizer

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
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
	Behavior         string              `json:"behavior"`          // Split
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

// splitter passes the non-empty parts of a non-empty text to yield, until yield returns false.
// first tells whether the text begins the input.
type splitter func(text string, first bool, yield func(string) bool) bool

// preTokenizer cuts text into words. No token crosses the border between two words.
type preTokenizer struct {
	splitters []splitter
	byteLevel bool   // the model's symbols are bytes, not characters
	metaspace string // what spaces become, if anything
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
	if p.byteLevel {
		return unsupported("after ByteLevel, pre-tokenizer", spec.Type)
	}
	switch spec.Type {
	case "Sequence":
		for _, inner := range spec.PreTokenizers {
			if err := p.add(inner); err != nil {
				return err
			}
		}
		return nil
	case "Split":
		if spec.Behavior != "Isolated" {
			return unsupported("pre-tokenizer Split with behavior", spec.Behavior)
		}
		// invert swaps matches and gaps, which Isolated treats alike.
		return p.addPattern(cmp.Or(spec.Pattern.Regex, regexp2.Escape(spec.Pattern.String)))
	case "Digits":
		p.splitters = append(p.splitters, splitDigits(spec.IndividualDigits))
		return nil
	case "ByteLevel":
		return p.addByteLevel(spec)
	case "Metaspace":
		return p.addMetaspace(spec)
	default:
		return unsupported("pre-tokenizer", spec.Type)
	}
}

func (p *preTokenizer) addPattern(pattern string) error {
	re, err := regexp2.Compile(pattern, regexp2.OptionMaxBacktrackingStackSize(-1))
	if err != nil {
		return fmt.Errorf("pre-tokenizer Split: %w", err)
	}
	p.splitters = append(p.splitters, splitPattern(re))
	return nil
}

func (p *preTokenizer) addByteLevel(spec *preTokenizerSpec) error {
	if p.metaspace != "" {
		return errors.New("pre-tokenizers Metaspace and ByteLevel together are not supported")
	}
	p.byteLevel = true
	if trueByDefault(spec.AddPrefixSpace) {
		p.splitters = append(p.splitters, markSpaces(" ", "always"))
	}
	if trueByDefault(spec.UseRegex) {
		return p.addPattern(byteLevelPattern)
	}
	return nil
}

func (p *preTokenizer) addMetaspace(spec *preTokenizerSpec) error {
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
	return s.text == "" || runSplitters(p.splitters, s.text, s.first, yield)
}

func runSplitters(splitters []splitter, text string, first bool, yield func(string) bool) bool {
	switch len(splitters) {
	case 0:
		return yield(text)
	case 1:
		return splitters[0](text, first, yield)
	}
	return splitters[0](text, first, func(part string) bool {
		more := runSplitters(splitters[1:], part, first, yield)
		first = false
		return more
	})
}

// splitPattern yields the matches of re and the gaps between them.
func splitPattern(re *regexp2.Regexp) splitter {
	return func(text string, _ bool, yield func(string) bool) bool {
		runes := []rune(text)
		done, more := 0, true
		cutAt := func(index int) {
			size := 0
			for _, r := range runes[done:index] {
				size += utf8.RuneLen(r)
			}
			more = more && (size == 0 || yield(text[:size]))
			text, done = text[size:], index
		}
		// Matching fails only on a timeout or a stack limit, and re has neither.
		_ = re.FindRunesMatches(runes, 0, func(match regexp2.MatchView) bool {
			index, length, _ := match.GroupRange(0)
			cutAt(index)
			cutAt(index + length)
			return more
		})
		return more && (text == "" || yield(text))
	}
}

// splitDigits parts numerals from other text and, if individual, from each other.
func splitDigits(individual bool) splitter {
	return func(text string, _ bool, yield func(string) bool) bool {
		start, afterDigit := 0, false
		for i, r := range text {
			digit := unicode.IsNumber(r)
			if i > 0 && (digit != afterDigit || digit && individual) {
				if !yield(text[start:i]) {
					return false
				}
				start = i
			}
			afterDigit = digit
		}
		return yield(text[start:])
	}
}

// markSpaces writes each space as marker, and makes the text begin with one if scheme says so.
func markSpaces(marker, scheme string) splitter {
	return func(text string, first bool, yield func(string) bool) bool {
		text = strings.ReplaceAll(text, " ", marker)
		if (scheme == "always" || scheme == "first" && first) && !strings.HasPrefix(text, marker) {
			text = marker + text
		}
		return yield(text)
	}
}

// splitBefore starts a word at each marker.
func splitBefore(marker string) splitter {
	return func(text string, _ bool, yield func(string) bool) bool {
		for {
			end := 1 + strings.Index(text[1:], marker)
			if end == 0 {
				return yield(text)
			}
			if !yield(text[:end]) {
				return false
			}
			text = text[end:]
		}
	}
}
