package tokenizer

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"
)

// maxTokenID bounds the table that a damaged file can make Load allocate.
const maxTokenID = 1 << 22

type decoderSpec struct {
	Type     string         `json:"type"`
	Decoders []*decoderSpec `json:"decoders"` // Sequence
	Pattern  patternSpec    `json:"pattern"`  // Replace
	Content  string         `json:"content"`  // Replace, Strip
	Start    int            `json:"start"`    // Strip
	Stop     int            `json:"stop"`     // Strip
	Prefix   string         `json:"prefix"`   // WordPiece
	Cleanup  bool           `json:"cleanup"`  // WordPiece
	metaspaceSpec
}

// decoderStage orders the parts of a decoder. Only chains in this order can be decoded a token at
// a time.
type decoderStage int

const (
	stageRewrite decoderStage = iota // Replace, Metaspace, WordPiece: piece to piece
	stageBytes                       // ByteFallback: pieces to bytes
	stageJoined                      // ByteLevel, Fuse: one text
	stageStripped
)

// decoder is a tokenizer.json decoder, reduced to a table of what each token adds to a text.
type decoder struct {
	tokens []decodedToken
	// rewrites turn a piece into text. first tells whether it is the first token of the text.
	rewrites     []func(piece string, first bool) string
	byteFallback bool
	strip        string // removed from the start of the text,
	stripCount   int    // this many times at most
	stage        decoderStage
}

type decodedToken struct {
	piece    string
	text     string // in the middle of a text; may be part of a character
	known    bool
	special  bool
	fallback bool // text is the byte of a <0xNN> piece
}

func newDecoder(spec *decoderSpec, vocab vocabulary, added *addedVocabulary) (*decoder, error) {
	d := &decoder{}
	if spec == nil {
		d.rewrites = append(d.rewrites, separateBySpace)
	} else if err := d.add(spec); err != nil {
		return nil, err
	}
	size := 0
	for piece, id := range vocab.all() {
		if id < 0 || id > maxTokenID {
			return nil, fmt.Errorf("token %q has id %d, outside 0 to %d", piece, id, maxTokenID)
		}
		size = max(size, int(id)+1)
	}
	for _, token := range added.byContent {
		size = max(size, int(token.id)+1)
	}
	d.tokens = make([]decodedToken, size)
	for piece, id := range vocab.all() {
		d.tokens[id] = d.decodePiece(piece, false)
	}
	for _, token := range added.byContent {
		d.tokens[token.id] = d.decodePiece(token.pattern, false)
		d.tokens[token.id].special = token.Special
	}
	return d, nil
}

func (d *decoder) add(spec *decoderSpec) error {
	if spec == nil {
		return nil
	}
	switch spec.Type {
	case "Sequence":
		for _, inner := range spec.Decoders {
			if err := d.add(inner); err != nil {
				return err
			}
		}
		return nil
	case "Replace":
		if spec.Pattern.String == "" {
			return unsupported("decoder Replace with the regex", spec.Pattern.Regex)
		}
		d.rewrites = append(d.rewrites, func(piece string, _ bool) string {
			return strings.ReplaceAll(piece, spec.Pattern.String, spec.Content)
		})
		return d.advance(spec, d.stage == stageRewrite, stageRewrite)
	case "Metaspace":
		scheme, err := spec.scheme()
		if err != nil {
			return err
		}
		d.rewrites = append(d.rewrites, restoreSpaces(spec.Replacement, scheme))
		return d.advance(spec, d.stage == stageRewrite, stageRewrite)
	case "WordPiece":
		d.rewrites = append(d.rewrites, joinSubwords(spec.Prefix))
		if spec.Cleanup {
			d.rewrites = append(d.rewrites, cleanUpSpaces)
		}
		return d.advance(spec, d.stage == stageRewrite, stageRewrite)
	case "ByteLevel":
		d.rewrites = append(d.rewrites, func(piece string, _ bool) string { return fromByteLevel(piece) })
		return d.advance(spec, d.stage == stageRewrite, stageJoined)
	case "ByteFallback":
		d.byteFallback = true
		return d.advance(spec, d.stage == stageRewrite, stageBytes)
	case "Fuse":
		return d.advance(spec, d.stage <= stageJoined, stageJoined)
	case "Strip":
		if spec.Stop != 0 || utf8.RuneCountInString(spec.Content) != 1 {
			return errors.New("decoder Strip is supported only for one character at the start of the text")
		}
		d.strip, d.stripCount = spec.Content, spec.Start
		return d.advance(spec, d.stage == stageJoined, stageStripped)
	default:
		return unsupported("decoder", spec.Type)
	}
}

func (d *decoder) advance(spec *decoderSpec, inOrder bool, next decoderStage) error {
	if !inOrder {
		return fmt.Errorf("decoder %q is not supported at this place in the sequence", spec.Type)
	}
	d.stage = next
	return nil
}

// separateBySpace is what Hugging Face does when a file has no decoder.
func separateBySpace(piece string, first bool) string {
	if first {
		return piece
	}
	return " " + piece
}

// joinSubwords puts a space before each piece that lacks the prefix of a word's later pieces.
func joinSubwords(prefix string) func(string, bool) string {
	return func(piece string, first bool) string {
		if rest, ok := strings.CutPrefix(piece, prefix); ok && !first {
			return rest
		}
		return separateBySpace(piece, first)
	}
}

// cleanUpSpaces removes the spaces before English punctuation and contractions, within one piece.
func cleanUpSpaces(piece string, _ bool) string {
	for _, rule := range [][2]string{
		{" .", "."}, {" ?", "?"}, {" !", "!"}, {" ,", ","}, {" ' ", "'"}, {" n't", "n't"}, {" 'm", "'m"},
		{" do not", " don't"}, {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"},
	} {
		piece = strings.ReplaceAll(piece, rule[0], rule[1])
	}
	return piece
}

func restoreSpaces(marker, scheme string) func(string, bool) string {
	return func(piece string, first bool) string {
		if first && scheme != "never" {
			return strings.ReplaceAll(piece, marker, "")
		}
		return strings.ReplaceAll(piece, marker, " ")
	}
}

func (d *decoder) decodePiece(piece string, first bool) decodedToken {
	token := decodedToken{piece: piece, text: piece, known: true}
	for _, rewrite := range d.rewrites {
		token.text = rewrite(token.text, first)
	}
	if b, ok := parseFallbackPiece(token.text); ok && d.byteFallback {
		token.text, token.fallback = string([]byte{b}), true
	}
	return token
}

// token returns the zero value for an id that the tokenizer lacks.
func (d *decoder) token(id int32) decodedToken {
	if id < 0 || int(id) >= len(d.tokens) {
		return decodedToken{}
	}
	return d.tokens[id]
}
