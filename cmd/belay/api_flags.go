package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/http"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/buildinfo"
)

// apiFlags are those of the commands that speak the OpenAI API.
type apiFlags struct {
	ServedModelName      []string `nargs:"+" sep:"none" placeholder:"NAME" help:"Names that requests may give as the model (default: the model as given)."`
	EnableAutoToolChoice bool     `help:"Changes nothing: a request with tools may always call them."`
	ToolCallParser       string   `placeholder:"NAME" help:"Form of the model's tool calls: ${tool_call_parsers} (default: the form that the chat template shows)."`
	ReasoningParser      string   `placeholder:"NAME" help:"Form of the model's reasoning, to separate it from the answer: ${reasoning_parsers} (default: the form that the chat template shows)."`
	Seed                 *int64   `placeholder:"N" help:"Make the seeds of requests without one repeatable (default: random)."`
	MaxRequestMemory     size     `default:"768M" help:"Most memory that open requests may make the host hold. One request may take half."`

	DefaultChatTemplateKwargs string `placeholder:"JSON" help:"Template variables for requests that do not set them, such as {\"enable_thinking\":false}."`
}

// parserNames returns the variables in the help of the parsers' flags.
func parserNames() kong.Vars {
	calls, reasoning := openai.ParserNames()
	return kong.Vars{"tool_call_parsers": strings.Join(calls, ", "), "reasoning_parsers": strings.Join(reasoning, ", ")}
}

// apiConfig is everything that makes a handler of the API.
type apiConfig struct {
	engine host.Config
	api    openai.Config
}

// config completes api, which says who may call.
func (f apiFlags) config(model string, engine engineFlags, api openai.Config, log *slog.Logger, con console) (apiConfig, error) {
	if model == "" {
		return apiConfig{}, errors.New("no model: give a checkpoint's folder or hub name before the flags, or with --model")
	}
	api.ModelNames, api.Root = f.ServedModelName, model
	api.ToolCallParser, api.ReasoningParser, api.TemplateArgs = f.ToolCallParser, f.ReasoningParser, f.DefaultChatTemplateKwargs
	api.MaxRequestMemory, api.Version, api.Logger = int64(f.MaxRequestMemory), buildinfo.Version(), log
	if err := api.Validate(); err != nil {
		return apiConfig{}, err
	}
	cfg, err := engine.config(model, log, con)
	cfg.Seed = f.Seed
	return apiConfig{cfg, api}, cmp.Or(err, api.CheckAdapters(cfg.Adapters))
}

// start loads the model. The caller closes the engine.
func (c apiConfig) start(ctx context.Context) (*host.Engine, http.Handler, error) {
	limitHeap(cmp.Or(c.api.MaxRequestMemory, openai.DefaultRequestMemory))
	engine, err := host.New(ctx, c.engine)
	if err != nil {
		return nil, nil, err
	}
	handler, err := openai.NewHandler(engine, c.api)
	if err != nil {
		return nil, nil, errors.Join(err, engine.Close())
	}
	return engine, handler, nil
}
