package gguf

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
)

// Weight is a tensor as transformers names it. Each expert's matrices stand alone.
type Weight struct {
	// Tensor has the file's name for it.
	Tensor
	// Key is transformers' name, or the file's if there is no other.
	Key string
	// PlusOne says that each stored value is 1 more than transformers'.
	PlusOne bool
	// headSize is 0 unless the rows are interleaved.
	headSize int
}

// Interleaved reports whether [Weight.StoredRow] moves any row.
func (w Weight) Interleaved() bool { return w.headSize > 0 }

// StoredRow returns where the file has a row of a matrix, or an element of a bias.
// Transformers has the halves of a head one after the other, and some files have them in turns.
func (w Weight) StoredRow(row int) int {
	if !w.Interleaved() {
		return row
	}
	i, half := row%w.headSize, w.headSize/2
	return row - i + 2*(i%half) + i/half
}

// experts is the key of the module that holds a block's experts.
const experts = "exps"

var (
	modelLayers = map[string]string{"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
	blockLayers = map[string]string{
		"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
		"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj", "attn_output": "self_attn.o_proj",
		"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm",
		"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj",
		"ffn_gate_inp": "mlp.gate", experts: "mlp.experts", "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
		"ffn_gate_shexp": "mlp.shared_expert.gate_proj", "ffn_up_shexp": "mlp.shared_expert.up_proj", "ffn_down_shexp": "mlp.shared_expert.down_proj",
	}
	// stackedLayers lists the matrices that a tensor holds for each expert.
	stackedLayers = map[string][]string{
		"ffn_gate_exps": {"gate_proj"}, "ffn_up_exps": {"up_proj"}, "ffn_down_exps": {"down_proj"}, "ffn_gate_up_exps": {"gate_proj", "up_proj"},
	}
)

// splitName takes apart a name such as blk.3.attn_q.weight. The block is -1 if it has none.
func splitName(name string) (block int, layer, suffix string) {
	block = -1
	if rest, ok := strings.CutPrefix(name, "blk."); ok {
		number, rest, _ := strings.Cut(rest, ".")
		if n, err := strconv.Atoi(number); err == nil && n >= 0 && strconv.Itoa(n) == number {
			block, name = n, rest
		}
	}
	layer, suffix, _ = strings.Cut(name, ".")
	return block, layer, suffix
}

// Weights lists the tensors, except those that [File.Config] has turned into settings.
func (f *File) Weights() ([]Weight, error) {
	const most = 1 << 18
	c := f.newConfig()
	var all []Weight
	for _, t := range f.Tensors {
		block, layer, suffix := splitName(t.Name)
		switch matrices := stackedLayers[layer]; {
		case t.Name == ropeFactors || t.Name == ropeShortFactors || t.Name == ropeLongFactors:
		case matrices == nil || block < 0 || suffix != "weight":
			all = append(all, c.weight(t))
		case len(t.Shape) != 3 || t.Shape[1]%len(matrices) != 0 || len(all)+t.Shape[0] > most:
			c.fail("tensor %q has shape %v, which is no stack of experts", t.Name, t.Shape)
		default:
			all = appendExperts(all, t, f.architecture.module(block, experts), matrices)
		}
	}
	return all, f.explain(c.err)
}

// module returns transformers' name for a layer, or "".
func (a architecture) module(block int, layer string) string {
	if block < 0 {
		return modelLayers[layer]
	}
	if name := cmp.Or(a.layers[layer], blockLayers[layer]); name != "" {
		return fmt.Sprintf("model.layers.%d.%s", block, name)
	}
	return ""
}

func (c *config) weight(t Tensor) Weight {
	a, w := c.file.architecture, Weight{Tensor: t, Key: t.Name}
	block, layer, suffix := splitName(t.Name)
	if module := a.module(block, layer); module != "" {
		w.Key = module + "." + suffix
	}
	switch {
	case strings.HasSuffix(layer, "_norm"):
		w.PlusOne = a.plusOne
	case suffix == "weight" && len(t.Shape) == 1:
		w.Shape = []int{1, t.Shape[0]} // Writers drop an outer dimension of 1.
	}
	if a.interleaved && (layer == "attn_q" || layer == "attn_k") {
		if c.headSize < 2 || c.headSize%2 != 0 || int64(w.Shape[0])%c.headSize != 0 {
			c.fail("tensor %q has shape %v, but the header says that a head has %d rows", t.Name, t.Shape, c.headSize)
		}
		w.headSize = int(c.headSize)
	}
	return w
}

func appendExperts(all []Weight, stack Tensor, module string, matrices []string) []Weight {
	t, size := stack, (stack.End-stack.Start)/int64(stack.Shape[0]*len(matrices))
	t.Shape = []int{stack.Shape[1] / len(matrices), stack.Shape[2]}
	for expert := range stack.Shape[0] {
		for _, matrix := range matrices {
			t.End = t.Start + size
			all = append(all, Weight{Tensor: t, Key: fmt.Sprintf("%s.%d.%s.weight", module, expert, matrix)})
			t.Start = t.End
		}
	}
	return all
}
