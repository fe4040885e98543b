package apitest

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

// The special tokens. Byte b has the id firstByte+b, and Options.Pieces follow.
const (
	BOS        = 1 // <|im_start|>
	EOS        = fixture.EOS
	firstByte  = 3
	FirstPiece = firstByte + 256
)

// AgentTemplate writes tools, tool calls and reasoning in Qwen3's forms.
const AgentTemplate = `{% for tool in tools or [] %}{{ tool | tojson }}
{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}{% if m.tool_call_id %} {{ m.tool_call_id }}{% endif %}:` +
	`{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}` +
	`{% for call in m.tool_calls %}<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>` +
	`{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:` +
	`{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}{% endif %}`

// Spell returns the tokens of text, which has one a byte.
func Spell(text string) []int32 {
	tokens := make([]int32, len(text))
	for i := range tokens {
		tokens[i] = firstByte + int32(text[i])
	}
	return tokens
}

// Say returns the tokens of a reply that ends after text.
func Say(text string) []int32 { return append(Spell(text), EOS) }

// writeModel returns the folder of a checkpoint whose tokenizer has no merges.
func writeModel(t testing.TB, o Options) string {
	model := fixture.Load(t, "llama")
	var tokenizer map[string]any
	require.NoError(t, json.Unmarshal(readFile(t, model.Path("tokenizer.json")), &tokenizer))

	vocab := map[string]int{"<|endoftext|>": 0, "<|im_start|>": BOS, "<|im_end|>": EOS}
	for b := range 256 {
		vocab[byteLevel(string([]byte{byte(b)}))] = len(vocab)
	}
	pieces := slices.Concat(o.Pieces, o.Special)
	for i, spelling := range o.Special {
		added, _ := tokenizer["added_tokens"].([]any)
		tokenizer["added_tokens"] = append(added, map[string]any{"id": FirstPiece + len(o.Pieces) + i, "content": spelling, "special": true})
	}
	for id := FirstPiece + len(pieces); id < scripted.VocabSize; id++ {
		pieces = append(pieces, fmt.Sprintf(" t%d", id))
	}
	for _, piece := range pieces {
		vocab[byteLevel(piece)] = len(vocab)
	}
	tokenizer["model"] = map[string]any{"type": "BPE", "vocab": vocab, "merges": []string{}}
	if o.AddBOS {
		tokenizer["post_processor"] = json.RawMessage(`{"type":"TemplateProcessing",
			"single":[{"SpecialToken":{"id":"<|im_start|>","type_id":0}},{"Sequence":{"id":"A","type_id":0}}],
			"special_tokens":{"<|im_start|>":{"id":"<|im_start|>","ids":[1],"tokens":["<|im_start|>"]}}}`)
		model.WriteFile(t, "tokenizer_config.json", []byte(`{"bos_token":"<|im_start|>","eos_token":"<|im_end|>"}`))
	}
	data, err := json.Marshal(tokenizer)
	require.NoError(t, err)
	model.WriteFile(t, "tokenizer.json", data)
	for name, content := range o.Files {
		model.WriteFile(t, name, []byte(content))
	}
	return model.Dir
}

// byteLevel spells bytes as a byte-level vocabulary does: those that do not
// print move, in order, to U+0100 and up.
func byteLevel(piece string) string {
	var spelled strings.Builder
	for _, b := range []byte(piece) {
		switch r := rune(b); {
		case b <= ' ':
			spelled.WriteRune(0x100 + r)
		case b >= 0x7f && b <= 0xa0:
			spelled.WriteRune(0x121 + r - 0x7f)
		case b == 0xad:
			spelled.WriteRune(0x143)
		default:
			spelled.WriteRune(r)
		}
	}
	return spelled.String()
}
