package tokenizer

import (
	"encoding/json"
	"fmt"
	"iter"
	"maps"

	"github.com/tidwall/gjson"
)

// noToken marks an absent id.
const noToken int32 = -1

// modelSpec has the fields of every kind of model.
type modelSpec struct {
	Type                    string     `json:"type"` // absent in the oldest files
	Vocab                   vocabulary `json:"vocab"`
	UnkToken                string     `json:"unk_token"`                 // BPE, WordPiece
	ContinuingSubwordPrefix string     `json:"continuing_subword_prefix"` // BPE, WordPiece
	ByteFallback            bool       `json:"byte_fallback"`             // BPE, Unigram
	MaxInputCharsPerWord    *int       `json:"max_input_chars_per_word"`  // WordPiece
	UnkID                   *int32     `json:"unk_id"`                    // Unigram
	// BPE
	Merges          []any   `json:"merges"` // "a b" or ["a", "b"]
	FuseUnk         bool    `json:"fuse_unk"`
	IgnoreMerges    bool    `json:"ignore_merges"`
	Dropout         float64 `json:"dropout"`
	EndOfWordSuffix string  `json:"end_of_word_suffix"`

	// pieces takes the place of Merges in a SentencePiece model, where any pair that spells a piece is merged.
	pieces []piece
}

// kind returns the model's type, which the oldest files leave to be told from the other fields.
func (s *modelSpec) kind() string {
	switch {
	case s.Type != "":
		return s.Type
	case s.Vocab.scored != nil:
		return "Unigram"
	case s.MaxInputCharsPerWord != nil:
		return "WordPiece"
	default:
		return "BPE"
	}
}

// vocabulary is an object from pieces to ids, or Unigram's list of pieces and scores.
type vocabulary struct {
	ids    map[string]int32
	scored []scoredPiece // by id; if a piece is repeated, ids has the last
}

type scoredPiece struct {
	text  string
	score float64
}

func (v *vocabulary) UnmarshalJSON(data []byte) (err error) {
	if data[0] != '[' {
		return json.Unmarshal(data, &v.ids)
	}
	gjson.ParseBytes(data).ForEach(func(_, entry gjson.Result) bool {
		text, score := entry.Get("0"), entry.Get("1")
		if text.Type != gjson.String || score.Type != gjson.Number {
			err = fmt.Errorf("entry %d of the vocab is not a piece and its score", len(v.scored))
		}
		v.scored = append(v.scored, scoredPiece{text.Str, score.Num})
		return err == nil
	})
	v.ids = make(map[string]int32, len(v.scored))
	for id, p := range v.scored {
		v.ids[p.text] = int32(id)
	}
	return err
}

func (v vocabulary) size() int {
	return max(len(v.ids), len(v.scored))
}

// all yields every id with its piece.
func (v vocabulary) all() iter.Seq2[string, int32] {
	if v.scored == nil {
		return maps.All(v.ids)
	}
	return func(yield func(string, int32) bool) {
		for id, p := range v.scored {
			if !yield(p.text, int32(id)) {
				return
			}
		}
	}
}

// model turns words into tokens.
type model interface {
	// exceeds reports whether word is certain to have more than limit tokens, without encoding it.
	exceeds(word string, limit int) bool
	newWordEncoder() wordEncoder
}

// wordEncoder is a model with its buffers. It belongs to one goroutine at a time.
type wordEncoder interface {
	// appendWord appends the tokens of one word.
	appendWord(ids []int32, word string, opts wordOptions) []int32
	// symbols returns the length of word that its buffers have grown to hold.
	symbols() int
}

type wordOptions struct {
	// literal forbids the special tokens in the model's vocabulary. Without it WordPiece and Unigram
	// use them like any piece, as in Hugging Face. BPE never does.
	literal bool
	// stop, once it is closed, leaves a long word unfinished.
	stop <-chan struct{}
}

func (o wordOptions) stopped() bool {
	select {
	case <-o.stop:
		return true
	default:
		return false
	}
}

// setModel builds the model, and the floor if it has one.
func (t *Tokenizer) setModel(spec *modelSpec) (err error) {
	switch kind := spec.kind(); {
	case kind == "BPE":
		m, err := newBPE(spec, t.preTokenizer.byteLevel, t.IsSpecial)
		if err != nil {
			return err
		}
		t.model, t.floor = m, m.floor.before(t.preTokenizer)
	case t.preTokenizer.byteLevel:
		err = unsupported("after ByteLevel, model", kind)
	case kind == "WordPiece":
		t.model, err = newWordPiece(spec, t.IsSpecial)
	case kind == "Unigram":
		t.model, err = newUnigram(spec, t.IsSpecial)
	default:
		err = unsupported("model", kind)
	}
	return err
}
