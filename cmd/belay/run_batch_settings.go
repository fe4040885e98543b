package main

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"

	"golang.org/x/sync/errgroup"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/gguf"
	"github.com/belay-engine/belay/plugin"
)

// answerSettings returns what decides a batch's answers besides its requests.
// Stored outputs hold these names and values, so a change to either makes those
// outputs impossible to resume. A new setting must be absent at its default.
func answerSettings(ctx context.Context, cfg apiConfig, info host.Info) (map[string]string, error) {
	settings := map[string]string{
		"device":                       info.Platform.Name,
		"dtype":                        string(info.Config.DType),
		"quantization":                 info.Config.Quantization,
		"tool-call-parser":             cfg.api.ToolCallParser,
		"reasoning-parser":             cfg.api.ReasoningParser,
		"default-chat-template-kwargs": digestText(canonicalJSON(cfg.api.TemplateArgs)),
		"chat-template":                digestText(cfg.engine.ChatTemplate),
		"override-generation-config":   canonicalJSON(cfg.engine.OverrideGenerationConfig),
		"hf-overrides":                 canonicalJSON(cfg.engine.HFOverrides),
		"mm-processor-kwargs":          canonicalJSON(cfg.engine.Images.ProcessorKwargs),
		"pooling":                      string(info.Config.Pooling),
		"pooler-config":                canonicalJSON(cfg.engine.PoolerConfig),
	}
	// The length in force would not do: it can depend on the memory that is free.
	if cfg.engine.MaxModelLen > 0 {
		settings["max-model-len"] = strconv.Itoa(cfg.engine.MaxModelLen)
	}
	if dtype := info.Config.StateDType; dtype != plugin.Float32 && slices.ContainsFunc(info.Groups, keepsStates) {
		settings["mamba-ssm-cache-dtype"] = string(dtype)
	}
	if cfg.engine.Seed != nil {
		settings["seed"] = strconv.FormatInt(*cfg.engine.Seed, 10)
	}
	if cfg.engine.AllowSpecialTokensInMessages {
		settings["allow-special-tokens-in-messages"] = "true"
	}

	var weightsErr, filesErr, poolingErr, tokenizerErr, processorErr, defaultsErr error
	tokenizerFiles := []string{"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.*", "additional_chat_templates/*.jinja"}
	model := info.Config.ModelPath()
	settings["weights"], weightsErr = digestModel(ctx, model, "*.safetensors")
	if info.Config.WeightsFile == "" {
		settings["model-files"], filesErr = digestFiles(ctx, model,
			append([]string{"config.json", "generation_config.json", "quant_model_description*.json"}, tokenizerFiles...)...)
	}
	if info.Config.WeightsFile == "" && info.Config.Pooling != "" {
		settings["pooling-files"], poolingErr = digestFiles(ctx, model, "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "[0-9]_*/config.json")
	}
	if info.TokenizerDir != model {
		// The model_type in a tokenizer's config.json can choose its class.
		settings["tokenizer"], tokenizerErr = digestModel(ctx, info.TokenizerDir, append(tokenizerFiles, "config.json")...)
	}
	if info.MaxImages > 0 {
		settings["image-processor"], processorErr = digestFiles(ctx, model, "preprocessor_config.json", "processor_config.json")
	}
	switch source := cfg.engine.GenerationConfig; source {
	case "", "auto":
	case "vllm":
		settings["generation-config"] = source
	default:
		settings["generation-config"], defaultsErr = digestFiles(ctx, source, "generation_config.json")
	}
	maps.DeleteFunc(settings, func(_, value string) bool { return value == "" })
	return settings, errors.Join(weightsErr, filesErr, poolingErr, tokenizerErr, processorErr, defaultsErr)
}

func keepsStates(g plugin.CacheGroup) bool { return g.Kind == plugin.RecurrentState }

// canonicalJSON spells an object with sorted keys and no spaces, and an empty one as "".
func canonicalJSON(text string) string {
	var object map[string]any
	if json.Unmarshal([]byte(text), &object) != nil || len(object) == 0 {
		return ""
	}
	canonical, _ := json.Marshal(object) // It came from JSON.
	return string(canonical)
}

func digestText(text string) string {
	if text == "" {
		return ""
	}
	sum := sha256.Sum256([]byte(text))
	return fmt.Sprintf("%x", sum[:8])
}

// digestModel is digestFiles for a folder. Of a GGUF file it digests the contents of
// every part, and no names, so that the file may be renamed.
func digestModel(ctx context.Context, model string, patterns ...string) (string, error) {
	if !gguf.IsFile(model) {
		return digestFiles(ctx, model, patterns...)
	}
	sums, err := checksums(ctx, filepath.Dir(model), gguf.Parts(filepath.Base(model)))
	return digestText(fmt.Sprintf("%x", sums)), err
}

// digestFiles digests the names and the whole contents of the files in dir that
// match a pattern.
func digestFiles(ctx context.Context, dir string, patterns ...string) (string, error) {
	var names []string
	for _, pattern := range patterns {
		matches, _ := fs.Glob(os.DirFS(dir), pattern) // Only a malformed pattern is an error.
		names = append(names, matches...)
	}
	sums, err := checksums(ctx, dir, names)
	return digestText(fmt.Sprintf("%q %x", names, sums)), err
}

// checksums uses CRC-32C, which guards against mistakes as well as a slower hash
// would, and keeps pace with reading weights from the page cache.
func checksums(ctx context.Context, dir string, names []string) ([]uint32, error) {
	sums := make([]uint32, len(names))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, name := range names {
		group.Go(func() (err error) {
			sums[i], err = checksum(ctx, os.DirFS(dir), name)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, fmt.Errorf("cannot identify the files in %s: %w", dir, err)
	}
	return sums, nil
}

func checksum(ctx context.Context, folder fs.FS, name string) (uint32, error) {
	file, err := folder.Open(name)
	if err != nil {
		return 0, err
	}
	defer func() { _ = file.Close() }()
	sum := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	for ctx.Err() == nil {
		if _, err := io.CopyN(sum, file, 64<<20); errors.Is(err, io.EOF) {
			return sum.Sum32(), nil
		} else if err != nil {
			return 0, err
		}
	}
	return 0, ctx.Err()
}
