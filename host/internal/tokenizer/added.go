package tokenizer

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

type addedTokenSpec struct {
	Content    string `json:"content"`
	Special    bool   `json:"special"`
	Normalized bool   `json:"normalized"`  // match in normalized text, not in the original
	LStrip     bool   `json:"lstrip"`      // swallow white space before it
	RStrip     bool   `json:"rstrip"`      // swallow white space after it
	SingleWord bool   `json:"single_word"` // match only between non-word characters
}

type addedToken struct {
	addedTokenSpec
	id      int32
	pattern string // Content as it appears in the text that is searched
}

// addedVocabulary holds the tokens that are matched by spelling, before the model sees the text.
type addedVocabulary struct {
	byContent       map[string]*addedToken
	raw, normalized addedTrie
}

// newAddedVocabulary numbers tokens as Hugging Face does, whatever ids the files state: a token
// keeps its id in vocab, or else takes the next free one.
func newAddedVocabulary(specs []addedTokenSpec, vocab vocabulary, n normalizer) *addedVocabulary {
	v := &addedVocabulary{byContent: make(map[string]*addedToken, len(specs))}
	var tokens []*addedToken
	next := int32(vocab.size())
	for _, spec := range specs {
		if spec.Content == "" {
			continue
		}
		if token, ok := v.byContent[spec.Content]; ok {
			token.addedTokenSpec = spec
			continue
		}
		id, ok := vocab.ids[spec.Content]
		if !ok {
			id = next
		}
		next = max(next, id+1)
		token := &addedToken{addedTokenSpec: spec, id: id, pattern: spec.Content}
		v.byContent[spec.Content] = token
		tokens = append(tokens, token)
	}
	for _, token := range tokens {
		if token.Normalized {
			token.pattern = n.apply(segment{text: token.Content}).text
			v.normalized.insert(token)
		} else {
			v.raw.insert(token)
		}
	}
	return v
}

// SpecialSpellings returns the spellings of the added tokens that are marked special, in no order.
func (t *Tokenizer) SpecialSpellings() []string {
	var spellings []string
	for content, token := range t.added.byContent {
		if token.Special {
			spellings = append(spellings, content)
		}
	}
	return spellings
}

// addedTrie finds added tokens in text, leftmost first and then longest.
type addedTrie struct {
	roots [256]*trieNode
}

type trieNode struct {
	edges    []byte // the byte that leads to each child
	children []*trieNode
	token    *addedToken
}

func (n *trieNode) child(b byte) *trieNode {
	if i := slices.Index(n.edges, b); i >= 0 {
		return n.children[i]
	}
	return nil
}

func (t *addedTrie) insert(token *addedToken) {
	if token.pattern == "" {
		return
	}
	first := token.pattern[0]
	if t.roots[first] == nil {
		t.roots[first] = new(trieNode)
	}
	node := t.roots[first]
	for _, b := range []byte(token.pattern[1:]) {
		if node.child(b) == nil {
			node.edges, node.children = append(node.edges, b), append(node.children, new(trieNode))
		}
		node = node.child(b)
	}
	node.token = token
}

func (t *addedTrie) empty() bool {
	return t.roots == [256]*trieNode{}
}

// find returns the first token at or after from and where it starts, or nil.
func (t *addedTrie) find(text string, from int) (token *addedToken, start int) {
	for start = from; start < len(text); start++ {
		for node, i := t.roots[text[start]], start+1; node != nil; node, i = node.child(text[i]), i+1 {
			if node.token != nil {
				token = node.token
			}
			if i == len(text) {
				break
			}
		}
		if token != nil {
			break
		}
	}
	return token, start
}

// split reports the added tokens of s, and the non-empty text between them, in order. It stops and
// returns false when a callback does. Text full of spellings that are not tokens is slow to search,
// so split also stops if tooLong is true of the text that it has passed over so far.
func (t *addedTrie) split(s segment, tooLong func(string) bool, onText func(segment) bool, onToken func(int32) bool) bool {
	done := 0 // everything before this offset has been reported
	for from, probe := 0, firstProbe; ; {
		token, start := t.find(s.text, from)
		if token == nil {
			return done == len(s.text) || onText(s.slice(done, len(s.text)))
		}
		from = start + len(token.pattern)
		if !token.appliesAt(s, start, from) {
			if from-done > probe {
				if probe *= 2; tooLong(s.text[done:from]) {
					return false
				}
			}
			continue
		}
		if token.LStrip && done < start {
			start = done + len(strings.TrimRightFunc(s.text[done:start], unicode.IsSpace))
		}
		if done < start && !onText(s.slice(done, start)) || !onToken(token.id) {
			return false
		}
		if token.RStrip {
			done = len(s.text) - len(strings.TrimLeftFunc(s.text[max(done, from):], unicode.IsSpace))
		} else {
			done = from
		}
	}
}

// appliesAt reports whether the token's spelling at s.text[start:end] stands for the token.
func (a *addedToken) appliesAt(s segment, start, end int) bool {
	// A space that the normalizer put before the pattern is no part of the spelling.
	lead := max(strings.Index(a.pattern, a.Content), 0)
	if a.Special && s.touchesLiteral(start+lead, end) {
		return false
	}
	if !a.SingleWord {
		return true
	}
	before, _ := utf8.DecodeLastRuneInString(s.text[:start])
	after, _ := utf8.DecodeRuneInString(s.text[end:])
	return !isWordRune(before) && !isWordRune(after)
}

// isWordRune is \w as Unicode defines it.
func isWordRune(r rune) bool {
	return unicode.In(r, unicode.L, unicode.Nl, unicode.Other_Alphabetic, unicode.M, unicode.Nd,
		unicode.Pc, unicode.Join_Control)
}
