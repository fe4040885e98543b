package models

import (
	"cmp"
	"encoding/json"
	"fmt"

	"github.com/belay-engine/belay/internal/configjson"
	"github.com/belay-engine/belay/worker/nn"
)

// Bounds far beyond any real model. They keep products of sizes from overflowing.
const (
	maxSize  = 1 << 24
	maxCount = 1 << 12 // Of layers, experts, heads, and elements of a head.
	maxSide  = 1 << 6  // Of a patch, and of a token in patches.
)

// configFile is the contents of config.json.
type configFile []byte

// config is a family's settings, which embed a [decoderConfig].
type config interface {
	// resolve checks the settings, and derives those that follow from others.
	resolve() error
}

// read sets the keys that the file has over the defaults in c, and resolves them.
func (f configFile) read(c config) error {
	if err := configjson.Unmarshal(f, c); err != nil {
		return err
	}
	return c.resolve()
}

// text returns the settings of the language model. A checkpoint that also has a
// vision tower keeps them under text_config, except for tie_word_embeddings.
func (f configFile) text() configFile {
	var c struct {
		Text map[string]json.RawMessage `json:"text_config"`
		Tied *json.RawMessage           `json:"tie_word_embeddings"`
	}
	if configjson.Unmarshal(f, &c) != nil || c.Text == nil {
		return f
	}
	if c.Tied != nil {
		c.Text["tie_word_embeddings"] = *c.Tied
	}
	return configFile(spell(c.Text))
}

// readVision is read and require for the tower's settings.
func (f configFile) readVision(c config, fixed settings) error {
	outer := struct {
		Vision json.RawMessage `json:"vision_config"`
	}{json.RawMessage("{}")}
	err := configjson.Unmarshal(f, &outer)
	if err := cmp.Or(err, configFile(outer.Vision).require(fixed), configFile(outer.Vision).read(c)); err != nil {
		return fmt.Errorf("vision_config: %w", err)
	}
	return nil
}

// settings holds keys of config.json with their values.
type settings map[string]any

// require refuses a file that gives one of the keys another value, unless that is null.
func (f configFile) require(fixed settings) error { return nn.Require(f, fixed) }

// spell returns a setting as JSON, in which numbers of any type look the same.
func spell(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}

func checkSize(key string, n, most int) error {
	if n < 1 || n > most {
		return fmt.Errorf("%s is %d, and must be from 1 to %d", key, n, most)
	}
	return nil
}

func checkFactor(key string, x float32) error {
	if x < 0x1p-24 || x > 0x1p24 {
		return fmt.Errorf("%s is %g, and must be a positive number from 2^-24 to 2^24", key, x)
	}
	return nil
}

// checkPerLayer checks a list that, unless it is absent, has one of two kinds for each layer.
func checkPerLayer(key string, list []string, layers int, a, b string) error {
	if list != nil && len(list) != layers {
		return fmt.Errorf("%s has %d entries, but num_hidden_layers is %d", key, len(list), layers)
	}
	for _, kind := range list {
		if kind != a && kind != b {
			return fmt.Errorf("%s entry %q is not supported in this architecture, only %s and %s", key, kind, a, b)
		}
	}
	return nil
}
