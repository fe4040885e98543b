package hub

import (
	"context"
	"fmt"
	"slices"
)

// Part says how much of a repository or folder is wanted.
type Part int

const (
	// Whole is a model with its tokenizer.
	Whole Part = iota
	// ModelOnly is a model that may lack a tokenizer.
	ModelOnly
	// TokenizerOnly is a tokenizer with its chat templates. No weights are fetched.
	TokenizerOnly
	// Adapter is a LoRA adapter, as PEFT saves it.
	Adapter
	// ggufOnly is a model in GGUF, whose weights' files hold everything. A name's choice asks for it.
	ggufOnly
)

// The files of an [Adapter].
const (
	AdapterConfigFile  = "adapter_config.json"
	AdapterWeightsFile = "adapter_model.safetensors"
)

// hasCheckpoint reports whether the part has a model's weights, besides the files that it names.
func (p Part) hasCheckpoint() bool { return p != TokenizerOnly && p != Adapter }

// noun is what errors call the part.
func (p Part) noun() string {
	switch p {
	case TokenizerOnly:
		return "tokenizer"
	case Adapter:
		return "adapter"
	default:
		return "model"
	}
}

// requiredFiles lists what the part needs besides weights. The first file is the
// one that is asked for to learn a revision's commit.
func (p Part) requiredFiles() []string {
	switch p {
	case ModelOnly:
		return []string{configFile}
	case TokenizerOnly:
		return []string{tokenizerFile}
	case Adapter:
		return []string{AdapterConfigFile, AdapterWeightsFile}
	case ggufOnly:
		return nil
	default:
		return []string{configFile, tokenizerFile}
	}
}

// optionalFiles lists the files that are asked for by name, and may be absent.
// The template for tools is among them because a mirror may not list files.
func (p Part) optionalFiles() []string {
	if p == ggufOnly || p == Adapter {
		return nil
	}
	text := []string{"tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json", templatesDir + "/tool_use.jinja"}
	if p == TokenizerOnly {
		return append(text, configFile) // Its model_type can choose the tokenizer's class.
	}
	return append(text, "generation_config.json", descriptionFile, "preprocessor_config.json", "processor_config.json",
		"modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json", "1_LogitScore/config.json")
}

// updateNamedFiles completes a part without a checkpoint, given its first required file.
func (r *repository) updateNamedFiles(ctx context.Context, first remoteFile) error {
	commit, required := first.commit, r.cache.part.requiredFiles()
	optional := withTemplates(r.cache.part.optionalFiles(), r.remote.list(ctx, commit))
	found, err := r.statAll(ctx, commit, slices.Concat(optional, required[1:]))
	if err != nil {
		return err
	}
	found[required[0]] = first
	for _, name := range required {
		if _, ok := found[name]; !ok {
			return fmt.Errorf("%s has no %s; use a repository that has one", r.name, name)
		}
	}
	progress := newProgress(r.progress, r.name)
	defer progress.close()
	for _, names := range [][]string{optional, required} {
		if err := r.fetchAll(ctx, commit, names, found, progress); err != nil {
			return err
		}
	}
	// Moving the revision away from a cached model would lose that model offline.
	model := r.cache
	model.part = ModelOnly
	if model.usable(model.commit(r.revision)) && !model.usable(commit) {
		return nil
	}
	return r.cache.setRef(r.revision, commit)
}
