package tokenizer

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
)

type postProcessorSpec struct {
	Type       string               `json:"type"`
	Processors []*postProcessorSpec `json:"processors"` // Sequence
	// BertProcessing, RobertaProcessing
	CLS tokenRef `json:"cls"`
	SEP tokenRef `json:"sep"`
	// TemplateProcessing
	Single        []templateItem `json:"single"`
	Pair          []templateItem `json:"pair"`
	SpecialTokens map[string]struct {
		IDs []int32 `json:"ids"`
	} `json:"special_tokens"`
}

// tokenRef is a token's spelling and id. Without an id, the spelling is looked up.
type tokenRef struct {
	spelling string
	id       *int32
}

func (r *tokenRef) UnmarshalJSON(data []byte) error {
	return json.Unmarshal(data, &[]any{&r.spelling, &r.id})
}

// templateItem is a special token, or one of the texts "A" and "B".
type templateItem struct {
	SpecialToken, Sequence *struct {
		ID     string `json:"id"`
		TypeID int32  `json:"type_id"`
	}
}

// These stand for the texts in a template.
const (
	firstText  int32 = -1
	secondText int32 = -2
)

// slot is a token or a text, with its token type.
type slot struct {
	id, typeID int32
}

// template places the texts among the post-processor's tokens.
type template []slot

// postProcessor has a template for one text, and one for a pair unless the file lacks a sound one.
type postProcessor struct {
	single, pair template
}

// surround returns the post-processor that puts the same tokens round each text.
func surround(prefix, suffix []int32) postProcessor {
	var p postProcessor
	for typeID, text := range []int32{firstText, secondText} {
		p.single = p.pair
		for _, id := range slices.Concat(prefix, []int32{text}, suffix) {
			p.pair = append(p.pair, slot{id, int32(typeID)})
		}
	}
	return p
}

func (t *Tokenizer) newPostProcessor(spec *postProcessorSpec) (postProcessor, error) {
	if spec == nil {
		return surround(nil, nil), nil
	}
	switch spec.Type {
	case "ByteLevel": // It changes only offsets.
		return surround(nil, nil), nil
	case "BertProcessing", "RobertaProcessing":
		cls, clsErr := t.resolve(spec.CLS)
		sep, sepErr := t.resolve(spec.SEP)
		single, second := template{{cls, 0}, {firstText, 0}, {sep, 0}}, template{{secondText, 1}, {sep, 1}}
		if spec.Type == "RobertaProcessing" {
			second = template{{sep, 0}, {secondText, 0}, {sep, 0}}
		}
		return postProcessor{single, slices.Concat(single, second)}, cmp.Or(clsErr, sepErr)
	case "TemplateProcessing":
		single, err := t.readTemplate(spec, spec.Single, firstText)
		// A model that only generates has no use for pairs, so a fault here is left to EncodePair.
		pair, _ := t.readTemplate(spec, spec.Pair, secondText, firstText)
		return postProcessor{single, pair}, err
	case "Sequence":
		all := surround(nil, nil)
		for _, step := range spec.Processors {
			outer, err := t.newPostProcessor(step)
			if err != nil {
				return postProcessor{}, err
			}
			all = outer.around(all)
		}
		return all, nil
	default:
		return postProcessor{}, unsupported("post-processor", spec.Type)
	}
}

// around applies p to the result of inner. If both change a pair, Hugging Face defines no result.
func (p postProcessor) around(inner postProcessor) postProcessor {
	switch plain := surround(nil, nil).pair; {
	case slices.Equal(inner.pair, plain) && len(inner.single) == 1:
		return p
	case slices.Equal(p.pair, plain) && len(p.single) == 1:
		return inner
	}
	at := slices.IndexFunc(p.single, func(s slot) bool { return s.id == firstText })
	return postProcessor{single: slices.Concat(p.single[:at], inner.single, p.single[at+1:])}
}

// readTemplate reads items that must hold exactly the given texts, which are in ascending order.
func (t *Tokenizer) readTemplate(spec *postProcessorSpec, items []templateItem, want ...int32) (template, error) {
	var slots template
	var texts []int32
	for _, item := range items {
		switch {
		case item.Sequence != nil:
			text := firstText
			if item.Sequence.ID == "B" {
				text = secondText
			}
			slots, texts = append(slots, slot{text, item.Sequence.TypeID}), append(texts, text)
		case item.SpecialToken != nil:
			token, ok := spec.SpecialTokens[item.SpecialToken.ID]
			if !ok {
				return nil, fmt.Errorf("the post-processor uses %q without defining it", item.SpecialToken.ID)
			}
			for _, id := range token.IDs {
				if _, err := t.resolve(tokenRef{id: &id}); err != nil {
					return nil, err
				}
				slots = append(slots, slot{id, item.SpecialToken.TypeID})
			}
		}
	}
	if slices.Sort(texts); !slices.Equal(texts, want) {
		return nil, errors.New("the post-processor's template must hold the text exactly once")
	}
	return slots, nil
}

func (t *Tokenizer) resolve(ref tokenRef) (int32, error) {
	if ref.id == nil {
		if id, ok := t.TokenID(ref.spelling); ok {
			return id, nil
		}
		return 0, fmt.Errorf("the post-processor uses %q without defining it", ref.spelling)
	}
	if *ref.id < 0 || int(*ref.id) >= t.VocabSize() {
		return 0, fmt.Errorf("the post-processor adds id %d, but there are %d tokens", *ref.id, t.VocabSize())
	}
	return *ref.id, nil
}

// with returns the template, without its tokens unless addSpecial is set.
func (t template) with(addSpecial bool) template {
	if addSpecial {
		return t
	}
	return slices.DeleteFunc(slices.Clone(t), func(s slot) bool { return s.id >= 0 })
}

// room returns how many of maxTokens the template leaves to the texts. Zero means no maximum.
func (t template) room(maxTokens int) int {
	if maxTokens <= 0 {
		return math.MaxInt
	}
	return maxTokens - len(t) + len(t.with(false))
}

// fill returns the ids of the template with the texts in their places.
func (t template) fill(first, second []int32) []int32 {
	ids := make([]int32, 0, len(t)+len(first)+len(second))
	for _, s := range t {
		ids = append(ids, s.ids(first, second)...)
	}
	return ids
}

// types returns the token type of each id that fill returns.
func (t template) types(first, second []int32) []int32 {
	types := make([]int32, 0, len(t)+len(first)+len(second))
	for _, s := range t {
		for range s.ids(first, second) {
			types = append(types, s.typeID)
		}
	}
	return types
}

func (s slot) ids(first, second []int32) []int32 {
	switch s.id {
	case firstText:
		return first
	case secondText:
		return second
	default:
		return []int32{s.id}
	}
}
