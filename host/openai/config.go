// Package openai serves a [host.Engine] over HTTP, with OpenAI's completion
// routes and vLLM's additions to them: its extra fields, tokenizer routes,
// probes and Prometheus metrics.
package openai

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/belay-engine/belay/host/openai/internal/reply"
)

// Config says how to present an engine. Errors name a field by its flag in the
// belay command.
type Config struct {
	// ModelNames lists the names that a request may give as its model. The first
	// is used in responses and metrics. By default there is one: Root.
	ModelNames []string
	// Root is the model's path or hub name.
	Root string
	// APIKeys lists the bearer tokens that open every route but /health, /ping
	// and /metrics, which need none. Without keys, all routes are open.
	APIKeys []string
	// ToolCallParser names the form of the model's tool calls: "hermes", or
	// "llama3_json" (also "llama4_json"). By default it is the form that the
	// chat template writes.
	ToolCallParser string
	// ReasoningParser, if set, separates the model's thinking from its answer:
	// "qwen3" or "deepseek_r1".
	ReasoningParser string
	// TemplateArgs, if set, is a JSON object of variables for the chat template,
	// such as {"enable_thinking": false}. A request's own take precedence.
	TemplateArgs string
	// AllowedOrigins lists the web origins, such as "http://localhost:3000", whose
	// pages may use the API; "*" is all. Without API keys, a request that any other
	// foreign page makes a browser send gets a 403.
	AllowedOrigins []string
	// MaxRequestMemory bounds the bytes that all open requests make the process
	// hold, and half of it those of any one; [DefaultRequestMemory] by default.
	MaxRequestMemory int64
	// Version is what /version reports.
	Version string
	// Logger receives a line per request, never with a prompt or a key in it. By
	// default nobody does.
	Logger *slog.Logger
}

// DefaultRequestMemory is the default of [Config.MaxRequestMemory].
const DefaultRequestMemory = 768 << 20

// minRequestMemory is the least that leaves room for ordinary requests.
const minRequestMemory = 1 << 20

// The reasoning parsers. Both read <think> blocks, but DeepSeek-R1 thinks even
// when nothing has opened one.
const (
	qwen3      = "qwen3"
	deepSeekR1 = "deepseek_r1"
)

func toolCallParsers() map[string]reply.CallFormat {
	return map[string]reply.CallFormat{"hermes": reply.Tagged, "llama3_json": reply.Bare, "llama4_json": reply.Bare}
}

// Validate returns the error that [NewHandler] would, without needing an engine.
func (c Config) Validate() error {
	if _, ok := toolCallParsers()[c.ToolCallParser]; !ok && c.ToolCallParser != "" {
		return fmt.Errorf("--tool-call-parser is %q, but must be one of %s",
			c.ToolCallParser, strings.Join(slices.Sorted(maps.Keys(toolCallParsers())), ", "))
	}
	if !slices.Contains([]string{"", qwen3, deepSeekR1}, c.ReasoningParser) {
		return fmt.Errorf("--reasoning-parser is %q, but must be %s or %s", c.ReasoningParser, qwen3, deepSeekR1)
	}
	if _, err := c.templateArgs(); err != nil {
		return err
	}
	if _, err := parseOrigins(c.AllowedOrigins); err != nil {
		return err
	}
	if c.MaxRequestMemory != 0 && c.MaxRequestMemory < minRequestMemory {
		return fmt.Errorf("--max-request-memory is %d bytes, but must be at least 1M", c.MaxRequestMemory)
	}
	for _, name := range c.ModelNames {
		if name == "" || !utf8.ValidString(name) {
			return fmt.Errorf("--served-model-name is %q, but must be text that is not empty", name)
		}
	}
	if slices.ContainsFunc(c.APIKeys, func(key string) bool { return key == "" || key != strings.TrimSpace(key) }) {
		return errors.New("--api-key cannot be empty, or begin or end with white space: no client could send it")
	}
	return nil
}

func (c Config) templateArgs() (args templateArgs, err error) {
	if c.TemplateArgs != "" && json.Unmarshal([]byte(c.TemplateArgs), &args) != nil {
		return nil, fmt.Errorf("--default-chat-template-kwargs must be a JSON object, not %s", c.TemplateArgs)
	}
	return args, nil
}

func (c Config) names() []string {
	if len(c.ModelNames) == 0 {
		return []string{c.Root}
	}
	return slices.Clone(c.ModelNames)
}
