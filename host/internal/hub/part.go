package hub

import "context"

// Part says how much of a repository or folder is wanted.
type Part int

const (
	// Whole is a model with its tokenizer.
	Whole Part = iota
	// ModelOnly is a model that may lack a tokenizer.
	ModelOnly
	// TokenizerOnly is a tokenizer with its chat templates. No weights are fetched.
	TokenizerOnly
	// ggufOnly is a model in GGUF, whose weights' files hold everything. A name's choice asks for it.
	ggufOnly
)

// noun is what errors call the part.
func (p Part) noun() string {
	if p == TokenizerOnly {
		return "tokenizer"
	}
	return "model"
}

// requiredFiles lists what the part needs besides weights. The first file is the
// one that is asked for to learn a revision's commit.
func (p Part) requiredFiles() []string {
	switch p {
	case ModelOnly:
		return []string{configFile}
	case TokenizerOnly:
		return []string{tokenizerFile}
	case ggufOnly:
		return nil
	default:
		return []string{configFile, tokenizerFile}
	}
}

// optionalFiles lists the files that are asked for by name, and may be absent.
// The template for tools is among them because a mirror may not list files.
func (p Part) optionalFiles() []string {
	if p == ggufOnly {
		return nil
	}
	text := []string{"tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json", templatesDir + "/tool_use.jinja"}
	if p == TokenizerOnly {
		return append(text, configFile) // Its model_type can choose the tokenizer's class.
	}
	return append(text, "generation_config.json", descriptionFile)
}

// updateTokenizer completes the tokenizer of a commit's snapshot, given its tokenizer.json.
func (r *repository) updateTokenizer(ctx context.Context, tokenizer remoteFile) error {
	commit := tokenizer.commit
	optional := withTemplates(TokenizerOnly.optionalFiles(), r.remote.list(ctx, commit))
	found, err := r.statAll(ctx, commit, optional)
	if err != nil {
		return err
	}
	found[tokenizerFile] = tokenizer
	progress := newProgress(r.progress, r.name)
	defer progress.close()
	for _, names := range [][]string{optional, {tokenizerFile}} {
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
