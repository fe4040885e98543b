// Package openai serves a [host.Engine] over HTTP, with OpenAI's completion
// and embedding routes and vLLM's additions to them: its extra fields, scoring,
// LoRA adapters, tokenizer routes, probes and Prometheus metrics.
package openai

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"
	"unicode/utf8"

	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/host/internal/turn"
)

// Config says how to present an engine. Errors name a field by its flag in the
// belay command.
type Config struct {
	// ModelNames lists the names that a request may give as its model. The first
	// is used in responses and metrics. By default there is one: Root.
	ModelNames []string
	// Root is the model's path or hub name.
	Root string
	// APIKeys lists the bearer tokens that open every route but /, /health, /ping
	// and /metrics, which need none. Without keys, all routes are open.
	APIKeys []string
	// ToolCallParser and ReasoningParser name the forms in which the model writes
	// tool calls and its thinking; see [ParserNames]. By default each is the form
	// that the chat template shows.
	ToolCallParser, ReasoningParser string
	// TemplateArgs, if set, is a JSON object of variables for the chat template,
	// such as {"enable_thinking": false}. A request's own take precedence.
	TemplateArgs string
	// AllowedOrigins lists the web origins, such as "http://localhost:3000", whose
	// pages may use the API; "*" is all. Without API keys, a request that any other
	// foreign page makes a browser send gets a 403.
	AllowedOrigins []string
	// AllowedMethods and AllowedHeaders, unless empty, list all that a browser's
	// preflight lets those pages send. AllowCredentials lets them send cookies and
	// client certificates.
	AllowedMethods, AllowedHeaders []string
	AllowCredentials               bool
	// MaxRequestMemory bounds the bytes that all open requests make the process
	// hold, and half of it those of any one; [DefaultRequestMemory] by default.
	MaxRequestMemory int64
	// AllowAdapterUpdates adds the routes that load and unload LoRA adapters. Whoever
	// may call them can have the engine read any folder, and download from the hub.
	AllowAdapterUpdates bool
	// Version is what /version reports.
	Version string
	// Logger receives a line per request, never with a prompt or a key in it. By
	// default nobody does.
	Logger *slog.Logger
}

// DefaultRequestMemory is the default of [Config.MaxRequestMemory].
const DefaultRequestMemory = 768 << 20

// ParserNames returns the values of [Config.ToolCallParser] and of [Config.ReasoningParser].
func ParserNames() (calls, reasoning []string) { return turn.ParserNames() }

// Validate returns the error that [NewHandler] would, without needing an engine.
func (c Config) Validate() error {
	for _, name := range c.ModelNames {
		if name == "" || !utf8.ValidString(name) {
			return fmt.Errorf("--served-model-name is %q, but must be text that is not empty", name)
		}
	}
	return c.service().Validate()
}

func (c Config) service() httpapi.Config {
	return httpapi.Config{
		ModelNames: c.names(), APIKeys: c.APIKeys, AllowedOrigins: c.AllowedOrigins, Logger: c.Logger,
		CORS:             httpapi.CORS{Methods: c.AllowedMethods, Headers: c.AllowedHeaders, Credentials: c.AllowCredentials},
		MaxRequestMemory: cmp.Or(c.MaxRequestMemory, DefaultRequestMemory),
		Turn:             turn.Config{ToolCallParser: c.ToolCallParser, ReasoningParser: c.ReasoningParser, TemplateArgs: c.TemplateArgs},
	}
}

func (c Config) names() []string {
	if len(c.ModelNames) == 0 {
		return []string{c.Root}
	}
	return slices.Clone(c.ModelNames)
}
