package models

import (
	"cmp"
	"fmt"

	"github.com/belay-engine/belay/worker/nn"
)

// encoderConfig holds the keys that BERT and the towers of its kind have.
type encoderConfig struct {
	HiddenSize int     `json:"hidden_size"`
	MLPSize    int     `json:"intermediate_size"`
	Layers     int     `json:"num_hidden_layers"`
	Heads      int     `json:"num_attention_heads"`
	NormEps    float32 `json:"layer_norm_eps"`
	Activation string  `json:"hidden_act"`

	// approximate says that the activation is GELU's tanh form.
	approximate bool
}

func (c *encoderConfig) resolve() error {
	switch c.Activation {
	case "gelu":
	case "gelu_new", "gelu_pytorch_tanh":
		c.approximate = true
	default:
		return fmt.Errorf("hidden_act %q is not supported, only gelu, gelu_new and gelu_pytorch_tanh", c.Activation)
	}
	return c.checkSizes()
}

func (c *encoderConfig) checkSizes() error {
	err := cmp.Or(
		checkSize("hidden_size", c.HiddenSize, maxSize), checkSize("intermediate_size", c.MLPSize, maxSize),
		checkSize("the number of layers", c.Layers, maxCount), checkSize("the number of heads", c.Heads, maxCount),
	)
	switch {
	case err != nil:
		return err
	case c.HiddenSize%c.Heads != 0:
		return fmt.Errorf("hidden_size (%d) is not a multiple of the number of heads (%d)", c.HiddenSize, c.Heads)
	case c.NormEps < 0 || c.NormEps >= 1:
		return fmt.Errorf("layer_norm_eps is %g, and must be at least 0 and below 1", c.NormEps)
	}
	return nil
}

type bertConfig struct {
	encoderConfig
	VocabSize  int `json:"vocab_size"`
	Positions  int `json:"max_position_embeddings"`
	TokenTypes int `json:"type_vocab_size"`
	Padding    int `json:"pad_token_id"`
}

func readBERT(file configFile, padding int) (*bertConfig, error) {
	c := &bertConfig{VocabSize: 30522, Positions: 512, TokenTypes: 2, Padding: padding}
	c.encoderConfig = encoderConfig{HiddenSize: 768, MLPSize: 3072, Layers: 12, Heads: 12, NormEps: 1e-12, Activation: "gelu"}
	return c, cmp.Or(
		file.read(c), file.require(settings{"position_embedding_type": "absolute", "is_decoder": false, "add_cross_attention": false}),
		checkSize("vocab_size", c.VocabSize, maxSize), checkSize("max_position_embeddings", c.Positions, maxSize), checkSize("type_vocab_size", c.TokenTypes, maxCount),
	)
}

// describe is the formula of both families. Their layers are under root only if the
// checkpoint has a head.
func (c *bertConfig) describe(m *nn.Model, root string, firstPosition int, head nn.Classifier) {
	m.Alias(root, "")
	m.Alias("LayerNorm.weight", "LayerNorm.gamma")
	m.Alias("LayerNorm.bias", "LayerNorm.beta")
	for _, unused := range []string{root + ".pooler", root + ".embeddings.position_ids", root + ".embeddings.token_type_ids", "cls", "lm_head"} {
		m.Skip(unused)
	}
	attn := nn.Bidirectional{Heads: c.Heads, QKV: []string{"self.query", "self.key", "self.value"}, Out: "output.dense"}
	mlp := nn.GELUMLP{Up: "intermediate.dense", Down: "output.dense", Size: c.MLPSize, Approximate: c.approximate}

	e := m.In(root).In("embeddings")
	x := e.Embed("word_embeddings", c.VocabSize, c.HiddenSize).Add(e.TokenTypes("token_type_embeddings", c.TokenTypes))
	x = e.LayerNorm("LayerNorm", x.Add(e.Positions("position_embeddings", c.Positions, firstPosition)), c.NormEps)
	for _, l := range m.In(root).Layers("encoder.layer", c.Layers) {
		x = l.LayerNorm("attention.output.LayerNorm", x.Add(l.Bidirectional("attention", x, attn)), c.NormEps)
		x = l.LayerNorm("output.LayerNorm", x.Add(l.GELUMLP(x, mlp)), c.NormEps)
	}
	m.Pool(x, head)
}

func bert(m *nn.Model, file configFile) error {
	c, err := readBERT(file, 0)
	if err == nil {
		c.describe(m, "bert", 0, nn.Classifier{Dense: "bert.pooler.dense", Out: "classifier"})
	}
	return err
}

// roberta is RoBERTa and XLM-RoBERTa, whose positions begin after the padding token's id.
func roberta(m *nn.Model, file configFile) error {
	c, err := readBERT(file, 1)
	if err == nil {
		c.describe(m, "roberta", c.Padding+1, nn.Classifier{Dense: "classifier.dense", Out: "classifier.out_proj"})
	}
	return err
}
