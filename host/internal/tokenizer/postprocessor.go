package tokenizer

import (
	"errors"
	"fmt"
)

type postProcessorSpec struct {
	Type       string               `json:"type"`
	Processors []*postProcessorSpec `json:"processors"` // Sequence
	// TemplateProcessing: each item of Single is a special token or the text.
	Single []struct {
		SpecialToken *struct {
			ID string `json:"id"`
		} `json:"SpecialToken"`
	} `json:"single"`
	SpecialTokens map[string]struct {
		IDs []int32 `json:"ids"`
	} `json:"special_tokens"`
}

// template holds the tokens that the post-processor puts around a text.
type template struct {
	prefix, suffix []int32
}

func newTemplate(spec *postProcessorSpec, vocabSize int) (template, error) {
	if spec == nil {
		return template{}, nil
	}
	switch spec.Type {
	case "ByteLevel": // It changes only offsets.
		return template{}, nil
	case "TemplateProcessing":
		return readTemplate(spec, vocabSize)
	case "Sequence":
		var all template
		for _, inner := range spec.Processors {
			outer, err := newTemplate(inner, vocabSize)
			if err != nil {
				return template{}, err
			}
			all = template{append(outer.prefix, all.prefix...), append(all.suffix, outer.suffix...)}
		}
		return all, nil
	default:
		return template{}, unsupported("post-processor", spec.Type)
	}
}

func readTemplate(spec *postProcessorSpec, vocabSize int) (template, error) {
	var t template
	side, texts := &t.prefix, 0
	for _, item := range spec.Single {
		if item.SpecialToken == nil {
			side = &t.suffix
			texts++
			continue
		}
		token, ok := spec.SpecialTokens[item.SpecialToken.ID]
		if !ok {
			return template{}, fmt.Errorf("the post-processor uses %q without defining it", item.SpecialToken.ID)
		}
		for _, id := range token.IDs {
			if id < 0 || int(id) >= vocabSize {
				return template{}, fmt.Errorf("the post-processor adds id %d, but there are %d tokens", id, vocabSize)
			}
		}
		*side = append(*side, token.IDs...)
	}
	if texts != 1 {
		return template{}, errors.New("the post-processor's template must hold the text exactly once")
	}
	return t, nil
}
