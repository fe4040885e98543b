// Package pooling decides whether a checkpoint embeds or scores texts instead of
// generating them, and finishes the vectors that the plugin returns.
package pooling

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/configjson"
	"github.com/belay-engine/belay/plugin"
)

// Options are the user's settings, in vLLM's terms. Empty means "auto".
type Options struct {
	// Runner is "generate" or "pooling", and Convert "none", "embed" or "classify".
	Runner, Convert string
	// PoolerConfig and HFOverrides are JSON objects.
	PoolerConfig, HFOverrides string
}

// Check refuses options that are wrong whatever the checkpoint.
func (o Options) Check() error {
	switch {
	case !slices.Contains([]string{"", "auto", "generate", "pooling"}, o.Runner):
		return fmt.Errorf("--runner is %q, but must be auto, generate or pooling", o.Runner)
	case !slices.Contains([]string{"", "auto", "none", "embed", "classify"}, o.Convert):
		return fmt.Errorf("--convert is %q, but must be auto, none, embed or classify", o.Convert)
	case o.Runner == "generate" && (o.converts() || o.PoolerConfig != ""):
		return fmt.Errorf("--convert and --pooler-config are for --runner pooling, but it is %s", o.Runner)
	}
	return new(Config).override(o.PoolerConfig)
}

func (o Options) converts() bool { return o.Convert == "embed" || o.Convert == "classify" }

// Config says how a model's texts become vectors. The zero value is for one that generates.
type Config struct {
	Method plugin.PoolingMethod
	// Activate says that an embedding is scaled to length 1, or that a score goes through
	// a sigmoid, unless a request says otherwise.
	Activate bool
	// MaxTokens, if positive, is the longest text that the model was trained for.
	MaxTokens int
	// Lowercase says that the tokenizer puts a text in lower case.
	Lowercase bool
	// Prompts holds the texts, such as "query: ", that may go before an input, by name.
	// DefaultPrompt is the one that does unless a request names another.
	Prompts       map[string]string
	DefaultPrompt string
	// ExcludesPrompt says that a prompt's tokens are to be left out of the pooling.
	ExcludesPrompt bool
	// Width, if positive, cuts a finished embedding whose request gives no length.
	Width int
	// Dimensions, unless it is empty, lists the only lengths that an embedding may be cut to.
	Dimensions []int
	// A language model's score is the logit of its last label less that of any other.
	// Labels has their ids, or else LabelPieces their spellings.
	Labels      []int32
	LabelPieces []string
	// UsesTemplate says that a text or a pair goes through the chat template, and
	// AddGenerationPrompt that the assistant's turn is then opened.
	UsesTemplate, AddGenerationPrompt bool
}

// modelConfig holds the keys of config.json that bear on pooling.
type modelConfig struct {
	Architectures []string `json:"architectures"`
	Dimensions    []int    `json:"matryoshka_dimensions"`
	LabelPieces   []string `json:"classifier_from_token"`
	// sentence-transformers has named a cross-encoder's activation in both of these.
	OldActivation        string `json:"sbert_ce_default_activation_function"`
	SentenceTransformers struct {
		Activation string `json:"activation_fn"`
	} `json:"sentence_transformers"`
}

// Load returns the configuration of a model's folder or GGUF file.
func Load(model string, o Options) (c Config, err error) {
	if o.Runner == "generate" {
		return c, nil
	}
	var config modelConfig
	_ = configjson.ReadModel(model, o.HFOverrides, &config) // A bad file is the plugin's to report.
	class := strings.Join(config.Architectures[:min(1, len(config.Architectures))], "")
	modules, err := readModules(model)
	if err != nil {
		return c, err
	}
	switch {
	case o.Convert == "classify",
		o.Convert != "embed" && (strings.HasSuffix(class, "ForSequenceClassification") || modules.has(logitScore) || len(config.LabelPieces) > 0):
		c = Config{Method: plugin.Classify, LabelPieces: config.LabelPieces}
		err = c.readClassifier(model, modules, cmp.Or(config.SentenceTransformers.Activation, config.OldActivation))
	case o.Runner == "pooling", o.converts(), o.PoolerConfig != "", modules.has(poolingModule), hasNoLanguageHead(class):
		c = Config{Method: plugin.Embed, Activate: len(modules) == 0 || modules.has(normalize), Dimensions: config.Dimensions}
		err = c.readEmbedder(model, modules)
	default:
		return c, nil
	}
	if err := cmp.Or(err, c.readTransformer(model), c.readPrompts(model), c.override(o.PoolerConfig)); err != nil {
		return Config{}, err
	}
	return c, nil
}

// Prompt returns the checkpoint's prompt of that name, or without one its default.
func (c *Config) Prompt(name string) (string, error) {
	prompt, known := c.Prompts[name]
	switch {
	case name == "":
		prompt = c.DefaultPrompt
	case !known:
		return "", fmt.Errorf("the checkpoint has no prompt named %q, only %q", name, slices.Sorted(maps.Keys(c.Prompts)))
	}
	if prompt != "" && c.ExcludesPrompt && !c.UsesTemplate && c.Method != plugin.PoolLast {
		return "", errors.New("the checkpoint leaves a prompt out of its pooling (include_prompt is false), which is not supported")
	}
	return prompt, nil
}

// hasNoLanguageHead goes by the endings that transformers gives its classes.
func hasNoLanguageHead(class string) bool {
	return strings.HasSuffix(class, "Model") && !strings.HasSuffix(class, "LMHeadModel") || strings.HasSuffix(class, "ForMaskedLM")
}

// override applies --pooler-config, which has had two spellings of each key.
func (c *Config) override(object string) error {
	var o struct {
		Type          string `json:"pooling_type"`
		SequenceType  string `json:"seq_pooling_type"`
		Normalize     *bool  `json:"normalize"`
		UseActivation *bool  `json:"use_activation"`
	}
	if err := configjson.UnmarshalKnown([]byte(cmp.Or(object, "{}")), &o); err != nil {
		return fmt.Errorf("--pooler-config takes only pooling_type, seq_pooling_type, normalize and use_activation: %w", err)
	}
	c.Activate = *cmp.Or(o.UseActivation, o.Normalize, &c.Activate)
	switch method := plugin.PoolingMethod(strings.ToLower(cmp.Or(o.SequenceType, o.Type))); {
	case method == "":
	case !slices.Contains([]plugin.PoolingMethod{plugin.PoolFirst, plugin.PoolMean, plugin.PoolLast}, method):
		return fmt.Errorf("--pooler-config: the pooling type is %q, but must be CLS, MEAN or LAST", cmp.Or(o.SequenceType, o.Type))
	case c.Method == plugin.Classify:
		return fmt.Errorf("--pooler-config: a classifier's head decides its pooling, so leave out the type %q", cmp.Or(o.SequenceType, o.Type))
	default:
		c.Method = method
	}
	return nil
}

// Normalize scales a vector to length 1, unless it is all zeros.
func Normalize(vector []float32) {
	length := max(math.Sqrt(dot(vector, vector)), 1e-12)
	for i, v := range vector {
		vector[i] = float32(float64(v) / length)
	}
}

// Cosine returns the cosine of the angle between two vectors, or 0 if one is all zeros.
func Cosine(a, b []float32) float32 {
	return float32(dot(a, b) / max(math.Sqrt(dot(a, a)*dot(b, b)), 1e-24))
}

func dot(a, b []float32) (sum float64) {
	for i, v := range a {
		sum += float64(v) * float64(b[i])
	}
	return sum
}

// Score turns a classifier's one logit, or those of a language model's labels, into a score.
func Score(logits []float32, activate bool) float32 {
	score := logits[len(logits)-1]
	if len(logits) > 1 {
		score -= logits[0]
	}
	if activate {
		return float32(1 / (1 + math.Exp(-float64(score))))
	}
	return score
}
