package tokenizer

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/configjson"
)

// config is what a folder's other files add to tokenizer.json.
//
// It has no add_bos_token or add_eos_token. Transformers 5 ignores both when there is a
// tokenizer.json, and transformers 4 writes their effect into that file's post-processor.
type config struct {
	declared []addedTokenSpec  // added_tokens_decoder, in id order
	special  []addedTokenSpec  // tokens with a role, then the additional special tokens
	named    map[string]string // role to spelling
	class    string            // empty unless the class rebuilds the pipeline
	options  classSpec
}

func loadConfig(dir, overrides string, spec *tokenizerSpec) (*config, error) {
	path := filepath.Join(dir, "tokenizer_config.json")
	c := &config{named: map[string]string{}}
	fields := map[string]json.RawMessage{}
	var model classSpec
	if err := cmp.Or(readOptional(path, &fields), readOptional(path, &c.options), readOptional(filepath.Join(dir, "config.json"), &model)); err != nil {
		return nil, err
	}
	model.Class = cmp.Or(c.options.Class, model.Class)
	if err := configjson.Unmarshal([]byte(cmp.Or(overrides, "{}")), &model); err != nil {
		return nil, fmt.Errorf("--hf-overrides: %w", err)
	}
	c.class = model.choose(spec)
	if raw, ok := fields["added_tokens_decoder"]; ok {
		var byID map[int32]addedTokenSpec
		if err := json.Unmarshal(raw, &byID); err != nil {
			return nil, fmt.Errorf("%s: added_tokens_decoder: %w", path, err)
		}
		for _, id := range slices.Sorted(maps.Keys(byID)) {
			c.declared = append(c.declared, byID[id])
		}
	} else if err := readOptional(filepath.Join(dir, "special_tokens_map.json"), &fields); err != nil {
		// As in transformers, this older file counts only without added_tokens_decoder, and then wins.
		return nil, err
	}
	withDefaults := defaultTokens(c.class)
	maps.Copy(withDefaults, fields)
	// As an object, and not a list, this key gives further roles, such as Gemma 3's boi_token.
	var roles map[string]json.RawMessage
	if json.Unmarshal(fields["extra_special_tokens"], &roles) == nil {
		maps.Copy(withDefaults, roles)
	}
	c.readSpecialTokens(withDefaults)
	return c, nil
}

// readOptional decodes a file if it is there.
func readOptional(path string, into any) error {
	if err := readJSON(path, into); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (c *config) readSpecialTokens(fields map[string]json.RawMessage) {
	// The order decides the ids of tokens that the vocabulary lacks.
	roles := []string{"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		if strings.HasSuffix(key, "_token") && !slices.Contains(roles, key) {
			roles = append(roles, key)
		}
	}
	for _, role := range roles {
		if token, ok := parseSpecialToken(fields[role]); ok {
			c.named[role] = token.Content
			c.special = append(c.special, token)
		}
	}
	for _, key := range []string{"additional_special_tokens", "extra_special_tokens"} {
		var list []json.RawMessage
		if json.Unmarshal(fields[key], &list) != nil {
			continue
		}
		for _, raw := range list {
			if token, ok := parseSpecialToken(raw); ok {
				c.special = append(c.special, token)
			}
		}
	}
}

// parseSpecialToken reads a string or an AddedToken object. Other values, such as null or the
// boolean of add_bos_token, name no token.
func parseSpecialToken(raw json.RawMessage) (addedTokenSpec, bool) {
	var token addedTokenSpec
	ok := json.Unmarshal(raw, &token.Content) == nil || json.Unmarshal(raw, &token) == nil
	token.Special = true
	return token, ok && token.Content != ""
}

// addedTokens completes tokenizer.json's list as transformers does. A later entry replaces the
// options of an earlier one with the same content.
func (c *config) addedTokens(listed []addedTokenSpec) []addedTokenSpec {
	tokens := slices.Concat(listed, c.declared)
	seen := make(map[string]bool, len(tokens))
	for _, token := range tokens {
		seen[token.Content] = true
	}
	for _, token := range c.special {
		if !seen[token.Content] {
			seen[token.Content] = true
			tokens = append(tokens, token)
		}
	}
	return tokens
}
